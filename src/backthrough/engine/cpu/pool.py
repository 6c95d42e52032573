"""The pool recycles memory. Touching a tensor's fresh pages costs about as much as the kernel that fills it.

malloc often hands a large block back to the system, so each step of a training loop would meet fresh pages.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backthrough.engine.cpu import staging

IDLE_BYTES = 512 << 20
IDLE_BUFFERS = 32
_SMALL = 1 << 18  # Any smaller buffer gets this many floats, as pages cost nothing until they are touched.
_ALWAYS_FRESH = (30 << 20) // 4  # malloc never recycles a block of more floats.
_BLANKS = {dtype: torch.empty(0, dtype=dtype, device="cpu") for dtype in (torch.float32, torch.float64)}
_NAN = -1  # These bits are NaN as a float, and two of them are as a double.


class Buffer(NamedTuple):
    floats: NDArray[np.float32]
    address: int  # on a cache line
    size: int


_idle_small: deque[Buffer] = deque(maxlen=IDLE_BUFFERS)
_idle: list[Buffer] = []  # oldest first
_returned: list[Buffer] = []
_lock = threading.Lock()


def take(count: int, dtype: torch.dtype, slack: int = 8) -> Buffer:
    """Take room for `count` numbers, or up to `slack` times as many. It holds anything, or in a trial NaN."""
    size = count * dtype.itemsize // 4
    buffer = _take(size, slack)
    if staging.current.get():
        buffer.floats[:size].view(np.int32)[:] = _NAN
    return buffer


def _take(size: int, slack: int) -> Buffer:
    if size <= _SMALL:
        try:
            return _idle_small.pop()
        except IndexError:
            return _new(_SMALL)
    with _lock:
        _settle()
        fits = [(each.size, -index) for index, each in enumerate(_idle) if size <= each.size <= slack * size]
        if fits:
            return _idle.pop(-min(fits)[1])
        # A growing job would leave a trail of buffers that are just too small.
        _idle[:] = [buffer for buffer in _idle if not size // 4 < buffer.size < size]
    return _new(size + size // 4)  # The spare quarter serves a slightly larger job.


def _new(size: int) -> Buffer:
    floats = np.empty(size + 16, np.float32)
    floats = floats[-floats.ctypes.data % 64 // 4 :]
    return Buffer(floats, floats.ctypes.data, size)


def give(buffer: Buffer) -> None:
    if buffer.size == _SMALL:
        return _idle_small.append(buffer)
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


def empty(shape: Sequence[int], dtype: torch.dtype, training: bool = False) -> Tensor:
    """Make a tensor for a result. The caller may keep it, so it gets no buffer that is much larger.

    A lent tensor cannot grow by `resize_`. Training forbids that anyway, and otherwise only the largest are lent.
    """
    if math.prod(shape) * dtype.itemsize > 4 * (_SMALL if training else _ALWAYS_FRESH):
        return _lend(shape, dtype, slack=2)
    blank = _BLANKS[dtype]  # PyTorch parses a size twice as fast when it is named.
    return blank.new_full(shape, math.nan) if staging.current.get() else blank.new_empty(size=shape)


def zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Make a tensor for a gradient."""
    if math.prod(shape) * dtype.itemsize > 4 * _SMALL:
        return _lend(shape, dtype, slack=2).zero_()
    return _BLANKS[dtype].new_zeros(size=shape)


def tape(size: int, dtype: torch.dtype) -> Tensor:
    return _lend((size,), dtype, slack=8) if size * dtype.itemsize > 4 * _SMALL else empty((size,), dtype)


def _lend(shape: Sequence[int], dtype: torch.dtype, slack: int) -> Tensor:
    """Make a tensor whose memory comes back when the last reference to its storage goes."""
    buffer = take(math.prod(shape), dtype, slack)
    view = np.ndarray(shape, f"f{dtype.itemsize}", buffer.floats)
    weakref.finalize(view, give, buffer).atexit = False
    return torch.from_numpy(view)
