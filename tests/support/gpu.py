"""Where the Triton tests run: on the GPU if there is one, and in Triton's interpreter if not."""

import importlib
import pkgutil

import pytest
import torch

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# The interpreter's bfloat16 products are wrong.
DTYPES = [torch.float32, torch.float16, *([torch.bfloat16] if ON_GPU else [])]

# The interpreter computes with NumPy, which warns of the infinities that kernels use on purpose.
TRITON_MARKS = [pytest.mark.triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
# Those that only models with delta nets or experts launch.
HYBRID_KERNELS = {
    f"{name}_kernel" for name in ("convolve", "scan", "gated_norm", "route", "group", "expert", "combine")
}


def gpu_backend(dtype=torch.float32, driver=None, **options):
    pytest.importorskip("triton")
    from splitserve.kernels.gpu.backend import GpuBackend
    from splitserve.kernels.gpu.driver import CudaDriver, Driver

    return GpuBackend(dtype, driver or (CudaDriver(DEVICE) if ON_GPU else Driver()), **options)


def all_kernels():
    """Every Triton function in the package that is launched on a grid, as its name says."""
    triton, package = pytest.importorskip("triton"), importlib.import_module("splitserve.kernels.gpu")
    names = [found.name for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    modules = [importlib.import_module(name) for name in names]
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, triton.KernelInterface) and name.endswith("_kernel")
    }
