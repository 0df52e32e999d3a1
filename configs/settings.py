"""Settings of the model and of a worker. Each field is also a flag, a YAML key and an environment variable."""

from typing import Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field, SecretStr


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ModelConfig(Settings):
    """Shared by routers and workers."""

    model: str = Field(description="A Hugging Face name or a folder")
    max_model_len: int | None = Field(None, ge=2, description="Longest prompt plus reply; by default the model's")


class LinkConfig(Settings):
    """How routers and workers talk to each other."""

    cluster_key: SecretStr | None = Field(
        None, min_length=16, description="The shared secret that authenticates and encrypts tcp:// links"
    )
    peer_timeout: float = Field(5.0, ge=1, description="Seconds of silence after which a peer counts as dead")


class EngineConfig(Settings):
    """How a worker computes."""

    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where to compute; auto prefers a GPU")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="Precision of weights and KV; auto is the checkpoint's"
    )
    quantization: Literal["int8", "fp8"] | None = Field(
        None, description="Turn matrices into 8 bits at load, for speed at a small cost in accuracy; fp8 needs a GPU"
    )
    load_format: Literal["auto", "dummy"] = Field("auto", description="dummy makes up weights, for benchmarks")
    tensor_parallel_size: int = Field(
        1, ge=1, le=64, description="GPUs, or CPU processes, that each worker divides its model and KV among"
    )
    kv_cache_memory: ByteSize | None = Field(
        None, gt=0, description="Each worker's KV pool, such as 2GiB; by default a share of the device's memory"
    )
    kv_offload_memory: ByteSize = Field(ByteSize(0), description="Host memory for blocks that the pool evicts")
    gpu_memory_utilization: float = Field(0.9, gt=0, le=1, description="The share of its GPU that a worker may fill")
    prefix_caching: bool = Field(True, description="Reuse the KV of prefixes that were seen before")
    max_num_seqs: int = Field(256, ge=1, le=4096, description="Most requests that a worker runs at once")
    max_num_batched_tokens: int | None = Field(
        None, ge=1, le=65536, description="Most tokens in a step; by default 256 on a CPU and 4096 on a GPU"
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="CPU threads per worker; by default workers share the host's cores"
    )
    reproducible: bool = Field(False, description="On a GPU, give the same bits in any batch; a CPU always does")
    kv_cache_dtype: Literal["auto", "fp8"] = Field("auto", description="fp8 halves KV on a GPU, at a cost in accuracy")
    disaggregate: Literal["auto", "always"] = Field(
        "auto", description="auto lets a decode worker compute a short missing part of a prompt itself"
    )
    speculate: Literal["auto", "off"] = Field(
        "auto", description="auto checks several drafted tokens in a step when that is faster; answers do not change"
    )
    draft_model: str | None = Field(None, description="A smaller model with the same vocabulary, to draft with")

    def step_tokens(self, device_type: str) -> int:
        return self.max_num_batched_tokens or (4096 if device_type == "cuda" else 256)


class WorkerConfig(Settings):
    """A worker's place in the cluster."""

    role: Literal["prefill", "decode", "mixed"] = Field("mixed", description="Which work the router sends here")
    router: list[str] = Field([], description="A router's ZMQ address; by default the local one on port 8000")
    kv_listen: str | None = Field(None, description="ZMQ address to serve KV on; by default it follows --router")
    kv_advertise: str | None = Field(None, description="ZMQ address that other workers dial, if not --kv-listen")
    kv_encryption: bool = Field(True, description="Encrypt KV on tcp:// links; turn off only on a trusted fabric")
