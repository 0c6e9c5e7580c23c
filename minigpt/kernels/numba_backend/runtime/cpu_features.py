"""The features of the target processor. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override them."""

from llvmlite import binding
from numba import config

from minigpt.kernels.numba_backend.runtime.numba_internals import get_host_cpu_features

CPU_NAME = config.CPU_NAME or binding.get_host_cpu_name()
_flags = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = frozenset(flag[1:] for flag in _flags.split(",") if flag.startswith("+"))
# Every ARM64 processor has NEON, but LLVM reports no features on macOS.
IS_ARM64 = binding.get_process_triple().startswith(("aarch64", "arm64"))

LANES = 16 if "avx512f" in FEATURES else 8 if "avx" in FEATURES else 4  # floats in a register
REGISTER_COUNT = 32 if IS_ARM64 or "avx512f" in FEATURES else 16
IS_AMD = "sse4a" in FEATURES
HAS_FLOAT16 = IS_ARM64 or "f16c" in FEATURES  # its conversion to float32
HAS_BFLOAT16 = "avx512bf16" in FEATURES
HAS_PAIR_PRODUCTS = {16: "avx512bw", 8: "avx2"}.get(LANES) in FEATURES  # of int16
HAS_VNNI = {16: "avx512vnni", 8: "avxvnni"}.get(LANES) in FEATURES  # those, with accumulation
BOUNDS_CHECK = bool(config.BOUNDSCHECK)
