"""Find what a PyTorch function does besides returning a result, by watching it at work on copies."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backthrough.engine import torch_private
from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.tracing.operators import operator, without_updates
from backthrough.loops.symbolic.stops import Refusal

_MOST_KNOWN = 8192


class Effects(NamedTuple):
    draws: bool
    writes: tuple[int, ...]  # These are the places, among its tensors, of those that it changes.
    operators: frozenset[str]


_known: dict[Hashable, Effects] = {}


def memory_of(tensor: Tensor) -> int:
    """Tensors that may overlap get the same number."""
    return tensor.untyped_storage().data_ptr() or id(tensor)


def effects_of(key: Hashable, tensors: Sequence[Tensor], call: Callable[[list[Tensor]], Any]) -> Effects:
    """`key` holds the function and its other arguments."""
    key = key, *[(tensor.dtype, tensor.ndim) for tensor in tensors]
    if (known := _known.get(key)) is None:
        with torch.no_grad():
            copies = [tensor.clone() for tensor in tensors]
            with _Inspector() as inspector:
                call(copies)
        writes = tuple(k for k, each in enumerate(copies) if memory_of(each) in inspector.written)
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        known = _known[key] = Effects(inspector.draws, writes, frozenset(inspector.operators))
    return known


class _Inspector(torch_private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.draws, self.written, self.operators = False, set[int](), set[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            kind = operator(without_updates(func, args)[0])
        except Unsupported as cause:
            raise Refusal(str(cause)) from None
        self.draws |= kind.noise is not None
        self.operators.add(kind.name)
        if kind.in_place:
            self.written.add(memory_of(args[0]))
        return func(*args, **(kwargs or {}))
