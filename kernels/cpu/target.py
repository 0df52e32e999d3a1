"""The instruction set that Numba compiles for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override the host's."""

import platform

from numba.core import codegen, config

FEATURES: str = vars(config)["CPU_FEATURES"]
if FEATURES is None:
    FEATURES = codegen.get_host_cpu_features()

X86 = platform.machine().lower() in ("x86_64", "amd64")


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


NATIVE_BF16 = has("avx512bf16")
VNNI = has("avx512vnni")
FUSED_MULTIPLY_ADD = has("fma") or not X86
CONVERTS_FP16 = has("f16c") or not X86
REGISTERS = 32 if has("avx512f") or not X86 else 16
REGISTER_LANES = 16 if has("avx512f") else 8 if has("avx") else 4
