"""Sorts failures into a few classes, so that thousands can be counted."""

import re

_CLASSES = {
    "out of memory": r"out of memory|OutOfMemory|lack of memory|of memory, and|allocate memory"
    r"|bad_alloc|MemoryError|ALLOC_FAILED|exitcode -9",
    "time limit": r"time limit|timed out|TimeoutError",
    "disk": r"of disk|disk is full|No space left",
    "lost worker": r"worker was lost",
    "no access": r"gated|is not a local folder|neither a folder|did not deliver"
    r"|RepositoryNotFound|40[134] Client Error",
    "remote code": r"trust.remote.code",
    "missing package": r"ImportError|ModuleNotFoundError|No module named"
    r"|_ext' is not defined|could not be loaded. Please install|is not installed",
    "unsupported": r"not support|unsupported|cannot export|cannot compress|only support|NotImplemented",
    "bad shape": r"shape|size mismatch|divisible|does not divide|past the limit",
    "GPU error": r"CUDA error|CUBLAS|NCCL",
    "crash": r"crashed|Segmentation|SIG(SEGV|ABRT|ILL|BUS)|exitcode -",
    "interrupted": r"Unfinished:|KeyboardInterrupt",
}
# Lower case on both sides is many times faster than ignoring case.
_PATTERNS = {name: re.compile(pattern.lower()) for name, pattern in _CLASSES.items()}


def classify(reason: str) -> str:
    lowered = reason.lower()
    return next((name for name, pattern in _PATTERNS.items() if pattern.search(lowered)), "error")
