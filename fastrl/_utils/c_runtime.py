"""Two hints to the C runtime under torch, for training a CNN on the CPU.

Neither changes a result, and each does nothing where the process's libraries lack the function.
"""

import ctypes

_PROCESS = ctypes.CDLL(None)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_BYTES, _LARGEST_HEAP_BLOCK = 256 << 20, 32 << 20
_OMP_PAUSE_SOFT = 1


def keep_freed_memory() -> None:
    """Has glibc keep some freed memory for the rest of the process, rather than return it.

    Otherwise each minibatch's activations go back to the system, and the next one pays a page fault
    for every 4 kB of them.
    """
    if hasattr(_PROCESS, "mallopt"):
        _PROCESS.mallopt(_M_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        _PROCESS.mallopt(_M_TRIM_THRESHOLD, _KEPT_BYTES)


def rest_openmp_threads() -> None:
    """Stops torch's idle threads from spinning, so that a simulator's threads get their cores."""
    if hasattr(_PROCESS, "omp_pause_resource_all"):
        _PROCESS.omp_pause_resource_all(_OMP_PAUSE_SOFT)
