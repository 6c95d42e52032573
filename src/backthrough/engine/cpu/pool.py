"""The pool recycles memory. Touching a tensor's fresh pages costs about as much as the kernel that fills it.

malloc often hands a large block back to the system, so each step of a training loop would meet fresh pages.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backthrough.engine.cpu import staging

IDLE_BYTES = 512 << 20
IDLE_BUFFERS = 32
_SMALL = 1 << 18  # Any smaller buffer gets this many floats, as pages cost nothing until they are touched.
_ALWAYS_FRESH = (30 << 20) // 4  # malloc never recycles a block of more floats.
_FLOAT = torch.empty(0, dtype=torch.float32, device="cpu")
_NAN = -1  # These bits are NaN as a float, and two of them are as a double.


class Buffer(NamedTuple):
    floats: NDArray[np.float32]
    address: int  # on a cache line
    size: int


_idle_small: deque[Buffer] = deque(maxlen=IDLE_BUFFERS)
_idle: list[Buffer] = []  # oldest first
_returned: list[Buffer] = []
_lock = threading.Lock()


def take(size: int, slack: int = 8) -> Buffer:
    """Take a buffer of `size` floats, or up to `slack` times as many. It holds anything, or in a trial NaN."""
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


def empty(*shape: int, training: bool = False) -> Tensor:
    """Make a float32 tensor for a result. The caller may keep it, so it gets no buffer that is much larger.

    A lent tensor cannot grow by `resize_`. Training forbids that anyway, and otherwise only the largest are lent.
    """
    if math.prod(shape) <= (_SMALL if training else _ALWAYS_FRESH):
        return _fresh(shape)
    return lend(shape, slack=2)


def _fresh(shape: Sequence[int]) -> Tensor:
    return (
        _FLOAT.new_empty(shape)
        if not staging.current.get()
        else _FLOAT.new_full(shape, _NAN, dtype=torch.int32).view(torch.float32)
    )


def zeros(shape: Sequence[int]) -> Tensor:
    """Make a tensor for a gradient."""
    return _FLOAT.new_zeros(shape) if math.prod(shape) <= _SMALL else lend(shape, slack=2).zero_()


def tape(size: int) -> Tensor:
    return _fresh((size,)) if size <= _SMALL else lend((size,), slack=8)


def lend(shape: Sequence[int], slack: int) -> Tensor:
    """Make a tensor whose memory comes back when the last reference to its storage goes."""
    buffer = take(math.prod(shape), slack)
    view = np.ndarray(shape, np.float32, buffer.floats)
    weakref.finalize(view, give, buffer).atexit = False
    return torch.from_numpy(view)


class Memory(NamedTuple):
    """This hands out the pool's memory in a kernel's type. A double takes the room of two floats."""

    dtype: torch.dtype

    def take(self, size: int) -> Buffer:
        return take(size * (self.dtype.itemsize // 4))

    def empty(self, *shape: int, training: bool = False) -> Tensor:
        if self.dtype is torch.float32:
            return empty(*shape, training=training)
        return self._as_doubles(empty(2 * math.prod(shape), training=training), shape)

    def zeros(self, shape: Sequence[int]) -> Tensor:
        return (
            zeros(shape)
            if self.dtype is torch.float32
            else self._as_doubles(zeros([2 * math.prod(shape)]), shape)
        )

    def tape(self, size: int) -> Tensor:
        return tape(size) if self.dtype is torch.float32 else self._as_doubles(tape(2 * size), [size])

    def _as_doubles(self, floats: Tensor, shape: Sequence[int]) -> Tensor:
        # Autograd does not let the caller change a view that a function has returned, and this is none.
        blank: Any = floats.new_empty(0, dtype=self.dtype)
        doubles: Tensor = blank.set_(floats.untyped_storage(), floats.storage_offset() // 2, shape)
        return doubles
