"""How much memory this process may have, and what is said when it runs out."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from backthrough.errors import InputError

# A container's limit is in one of these, by the version of Linux's control groups.
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


def memory_limit() -> int:
    """Return the bytes that the machine has, or fewer if a container or `ulimit -v` caps them."""
    limits = [psutil.virtual_memory().total]
    if sys.platform == "linux":
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
        for name in _CONTAINER_LIMITS:
            with suppress(OSError, ValueError):
                limits.append(int(Path(name).read_text()))
    return int(min(limit for limit in limits if limit > 0))


@contextmanager
def refusing_exhaustion(job: str, remedy: str) -> Iterator[None]:
    """Turn a failed allocation, by Python or by PyTorch on any device, into a refusal."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = "can't allocate", "not enough memory", "out of memory", "bad_alloc"
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise InputError(f"{job} ran out of memory. {remedy}") from error
        raise
