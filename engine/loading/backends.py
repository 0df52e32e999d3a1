"""The one place where a back end is chosen."""

import torch

from ...configs.errors import StartupError
from ...configs.folders import cache_folder, runtime_folder
from ...configs.settings import EngineConfig
from ...kernels.interface import Backend
from ..models.config import DecoderConfig

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def choose_device(settings: EngineConfig) -> torch.device:
    if settings.device != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", 0)
    if settings.device == "cuda":
        raise StartupError(f"--device cuda needs a GPU and a CUDA build of torch; torch {torch.__version__} sees none")
    return torch.device("cpu")


def choose_dtype(settings: EngineConfig, config: DecoderConfig) -> torch.dtype:
    name = (config.dtype or config.torch_dtype or "float32") if settings.dtype == "auto" else settings.dtype
    if name not in DTYPES:
        raise StartupError(f"the checkpoint's dtype, {name}, is not supported: choose one with --dtype")
    return DTYPES[name]


def open_backend(settings: EngineConfig, device: torch.device, dtype: torch.dtype) -> Backend:
    if device.type == "cuda":
        from ...kernels.gpu.backend import GpuBackend

        return GpuBackend(dtype, device)

    from ...kernels.cpu.backend import CpuBackend

    return CpuBackend(dtype, settings.threads, cache_folder(), runtime_folder())
