"""The cause of a failure that a library or another tool gives only in words."""

import re

from ovbench.system.errors import Cause

_WORDS = {
    Cause.OUT_OF_MEMORY: r"out of memory|OutOfMemory|allocate memory|bad_alloc|MemoryError|ALLOC_FAILED"
    r"|exitcode -9",
    Cause.TIME_LIMIT: r"time limit|timed out|TimeoutError",
    Cause.DISK: r"No space left",
    Cause.NO_ACCESS: r"gated|is not a local folder|RepositoryNotFound|40[134] Client Error",
    Cause.REMOTE_CODE: r"trust_remote_code",
    Cause.MISSING_PACKAGE: r"ImportError|ModuleNotFoundError|No module named"
    r"|_ext' is not defined|could not be loaded. Please install|is not installed",
    Cause.UNSUPPORTED: r"not support|unsupported|only support|NotImplemented",
    Cause.BAD_SHAPE: r"shape|size mismatch|divisible",
    Cause.GPU_ERROR: r"CUDA error|CUBLAS|NCCL",
    Cause.CRASH: r"crashed|Segmentation|SIG(SEGV|ABRT|ILL|BUS)|exitcode -",
    Cause.INTERRUPTED: r"KeyboardInterrupt",
}
# Lower case on both sides is many times faster than ignoring case.
_PATTERNS = {cause: re.compile(pattern.lower()) for cause, pattern in _WORDS.items()}


def classify(reason: str) -> Cause:
    lowered = reason.lower()
    return next((cause for cause, pattern in _PATTERNS.items() if pattern.search(lowered)), Cause.OTHER)
