"""The one place where a back end is chosen."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from ...configs.errors import StartupError
from ...configs.folders import cache_folder, runtime_folder
from ...configs.settings import EngineConfig
from ...kernels.interface import Backend, Scheme
from ..models.config import DecoderConfig

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def choose_device(settings: EngineConfig, rank: int = 0) -> torch.device:
    if settings.device != "cpu" and torch.cuda.is_available():
        _check_gpu(settings)
        return torch.device("cuda", rank)
    if settings.device == "cuda":
        raise StartupError(f"--device cuda needs a GPU and a CUDA build of torch; torch {torch.__version__} sees none")
    return torch.device("cpu")


def _check_gpu(settings: EngineConfig) -> None:
    name, (major, minor) = torch.cuda.get_device_name(0), torch.cuda.get_device_capability(0)
    card = f"this {name} has {major}.{minor}"
    if major < 8:
        raise StartupError(f"the GPU kernels need compute capability 8.0 or later, and {card}: use --device cpu")
    if (size := settings.tensor_parallel_size) > 1 and size > (count := torch.cuda.device_count()):
        raise StartupError(f"--tensor-parallel-size {size} needs as many GPUs, and this worker sees {count}")
    if settings.kv_cache_dtype == "fp8" and (major, minor) < (8, 9):
        raise StartupError(f"--kv-cache-dtype fp8 needs compute capability 8.9 or later, and {card}")
    if importlib.util.find_spec("triton") is None:
        raise StartupError("the GPU kernels need Triton: install it, or use --device cpu")
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        raise StartupError("Triton needs a C compiler to launch GPU kernels: install gcc or clang, or name one in CC")
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").is_file():
        raise StartupError("Triton needs Python's C headers to launch GPU kernels: install python3-dev or its like")


def choose_dtype(settings: EngineConfig, config: DecoderConfig) -> torch.dtype:
    name = (config.dtype or config.torch_dtype or "float32") if settings.dtype == "auto" else settings.dtype
    if name not in DTYPES:
        raise StartupError(f"the checkpoint's dtype, {name}, is not supported: choose one with --dtype")
    return DTYPES[name]


def choose_kv_dtype(settings: EngineConfig, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    if settings.kv_cache_dtype == "auto":
        return dtype
    if device.type != "cuda":
        raise StartupError("--kv-cache-dtype fp8 needs a GPU, and this worker runs on the CPU")
    return torch.float8_e4m3fn


def choose_scheme(settings: EngineConfig, device: torch.device, backend: Backend | None, fp8: bool) -> Scheme | None:
    """An `fp8` checkpoint stays so where FP8 can be multiplied, and is widened elsewhere."""
    if backend:
        multiplies_fp8 = "fp8" in backend.schemes
    else:
        multiplies_fp8 = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    if settings.quantization == "fp8" and not multiplies_fp8:
        raise StartupError("--quantization fp8 needs a GPU of compute capability 8.9 or later: use int8")
    return settings.quantization or ("fp8" if fp8 and multiplies_fp8 else None)


def open_backend(settings: EngineConfig, device: torch.device, dtype: torch.dtype) -> Backend:
    if device.type == "cuda":
        from ...kernels.gpu.backend import GpuBackend
        from ...kernels.gpu.driver import CudaDriver

        return GpuBackend(dtype, CudaDriver(device), choose_kv_dtype(settings, device, dtype), settings.reproducible)

    from ...kernels.cpu.backend import CpuBackend

    return CpuBackend(dtype, settings.threads, cache_folder(), runtime_folder())
