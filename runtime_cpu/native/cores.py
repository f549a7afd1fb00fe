"""How many threads are worth running."""

import math
import os
from contextlib import suppress
from pathlib import Path

import psutil

from runtime_cpu.errors import require

_SYSTEM = Path("/sys")


def _allowed() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The processors that affinity and the container's quota leave to this process."""
    count = len(_allowed())
    with suppress(OSError, ValueError):  # no file, or "max"
        quota, period = (_SYSTEM / "fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def fast_cores() -> int:
    """Physical cores, without those under 60% of the fastest one's capacity."""
    folders = [_SYSTEM / f"devices/system/cpu/cpu{cpu}" for cpu in _allowed()]
    try:
        cores = {(folder / "topology/thread_siblings_list").read_text(): folder for folder in folders}
    except OSError:
        return psutil.cpu_count(logical=False) or 1
    capacities = [_capacity(folder) for folder in cores.values()]
    return sum(capacity >= 0.6 * max(capacities) for capacity in capacities)


def _capacity(core: Path) -> int:
    """Its speed relative to the others. Linux states it only where cores differ."""
    file = core / "cpu_capacity"
    return int(file.read_text()) if file.exists() else 1


def thread_count(requested: int | None) -> int:
    """Never more than there are processors: spinning threads that share one only slow each other down."""
    require(requested is None or requested > 0, f"the number of threads must be positive, not {requested}")
    return min(requested or fast_cores(), usable_cores())
