"""The pool recycles memory. Touching a tape's fresh pages costs about as much as the kernel that fills it."""

import math
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

IDLE_BYTES = 512 << 20
IDLE_BUFFERS = 16
_ALWAYS_FRESH_BYTES = 30 << 20  # malloc recycles smaller blocks itself
_SMALL_BYTES = 1 << 17
_FLOAT = torch.empty(0, dtype=torch.float32, device="cpu")


class Buffer(NamedTuple):
    floats: NDArray[np.float32]
    address: int  # on a cache line
    size: int


_idle: list[Buffer] = []  # oldest first
_returned: list[Buffer] = []
_lock = threading.Lock()


def take(size: int) -> Buffer:
    """Take a buffer of at least `size` floats, which may hold anything."""
    with _lock:
        _settle()
        most = max(8 * size, 1 << 18)
        if _idle and size <= _idle[-1].size <= most and _idle[-1].size <= 1 << 18:
            return _idle.pop()
        fits = [(buffer.size, -index) for index, buffer in enumerate(_idle) if size <= buffer.size <= most]
        if fits:
            return _idle.pop(-min(fits)[1])
        # A growing job would leave a trail of buffers that are just too small.
        _idle[:] = [buffer for buffer in _idle if not size // 4 < buffer.size < size]
    # Pages of the spare quarter cost nothing until a slightly larger job touches them.
    floats = np.empty(size + size // 4 + 32, np.float32)
    floats = floats[-floats.ctypes.data % 64 // 4 :]
    return Buffer(floats, floats.ctypes.data, floats.size)


def give(buffer: Buffer) -> None:
    # The collector may call this while the same thread holds the lock.
    _returned.append(buffer)
    if _lock.acquire(blocking=False):
        try:
            _settle()
        finally:
            _lock.release()


def _settle() -> None:
    while _returned:
        _idle.append(_returned.pop())
        while len(_idle) > IDLE_BUFFERS or 4 * sum([buffer.size for buffer in _idle]) > IDLE_BYTES:
            del _idle[0]


def empty(*shape: int) -> Tensor:
    """Make an empty float32 tensor, from recycled memory where that pays."""
    if 4 * math.prod(shape) < _ALWAYS_FRESH_BYTES:
        return _FLOAT.new_empty(shape)
    return lend(*shape)


def zeros(shape: Sequence[int]) -> Tensor:
    if 4 * math.prod(shape) < _ALWAYS_FRESH_BYTES:
        return _FLOAT.new_zeros(shape)
    return lend(*shape).zero_()


def tape(size: int) -> Tensor:
    """Return a tensor for a tape. Those come and go in a way that makes malloc hand their pages back."""
    return empty(size) if 4 * size < _SMALL_BYTES else lend(size)


def lend(*shape: int) -> Tensor:
    """Make a tensor whose memory comes back when the last reference to its storage goes."""
    size = math.prod(shape)
    buffer = take(size)
    view = buffer.floats[:size].reshape(shape)
    weakref.finalize(view, give, buffer).atexit = False
    return torch.from_numpy(view)
