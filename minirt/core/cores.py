"""How many cores, and how much memory, this process may use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

from minirt.core import config


def usable_core_ids() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _words_of(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's control groups, and of those above them."""
    for line in _words_of(root / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        relative = Path(group.lstrip("/"))
        # A container may see its own group at the top, whatever the path says.
        for folder in (relative, *relative.parents):
            yield root / "sys/fs/cgroup" / controllers / folder


def _quotas(root: Path) -> Iterator[list[str]]:
    """Each is a quota and its period."""
    for at in _control_groups(root, "cpu"):
        yield _words_of(at / "cpu.max")
        yield _words_of(at / "cpu.cfs_quota_us") + _words_of(at / "cpu.cfs_period_us")


def cpu_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that a container may use, or infinity."""
    limited = (pair for pair in _quotas(root) if len(pair) == 2 and pair[0].isdecimal())
    return min((int(quota) / int(period) for quota, period in limited), default=math.inf)


def core_limit() -> float:
    """What limits the cores besides their affinity mask."""
    return min(cpu_quota(), config.python_cpu_count() or math.inf)


def usable_cores() -> int:
    return max(1, math.ceil(min(len(usable_core_ids()), core_limit())))


def usable_memory(root: Path = Path("/")) -> int:
    """The bytes of the machine, or of a container if that has fewer."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for at in _control_groups(root, "memory"):
        words = _words_of(at / "memory.max") + _words_of(at / "memory.limit_in_bytes")
        limits += map(int, filter(str.isdecimal, words))
    return min(limits)
