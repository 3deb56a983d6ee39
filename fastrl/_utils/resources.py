"""The processors and the memory that this process may really use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from fastrl._utils.errors import FastRLError

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_MEMINFO = Path("/proc/meminfo")
# Allocations this small are not checked, which saves reading the system's files.
_ALWAYS_FITS = 1 << 24


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control groups, version 1 or 2, and their ancestors: any may set a limit."""
    for line in _words(_OWN_CGROUPS):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            relative = Path(group.lstrip("/"))
            yield from (_CGROUP_ROOT / controllers / part for part in (relative, *relative.parents))


def usable_cpus(process: int = 0) -> int:
    """The number of CPUs that a process's affinity (by default this one's) and any quota allow."""
    count = os.cpu_count() or 1
    with contextlib.suppress(AttributeError, OSError):
        count = len(os.sched_getaffinity(process))
    for folder in _cgroup_folders("cpu"):
        quota = _words(folder / "cpu.max") or [
            *_words(folder / "cpu.cfs_quota_us"),
            *_words(folder / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdigit():
            count = min(count, max(1, int(quota[0]) // int(quota[1])))
    return count


def usable_memory() -> int:
    """The number of bytes that are available, within any container limit."""
    info = _words(_MEMINFO)
    if "MemAvailable:" in info:
        size = int(info[info.index("MemAvailable:") + 1]) * 1024
    else:
        size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroup_folders("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            size = min(size, int(limit[0]))
    return size


def format_bytes(size: int) -> str:
    units = ("bytes", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
    power = min(int(math.log2(max(size, 1))) // 10, len(units) - 1)
    return f"{size / 1024**power:,.1f} {units[power]}"


def require_memory(size: int, what: str) -> None:
    """Raises if `size` bytes do not fit. The OS would grant them, and kill the process later."""
    if size > _ALWAYS_FITS and size > (usable := usable_memory()):
        raise FastRLError(
            f"{what} would need {format_bytes(size)} of memory,"
            f" and {format_bytes(usable)} is available"
        )
