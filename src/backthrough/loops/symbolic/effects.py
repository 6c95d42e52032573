"""Find what a PyTorch function does besides returning a result, by watching it at work on copies."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backthrough.engine import torch_private
from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.tracing.calls import replaced, tensors_in
from backthrough.engine.tracing.operators import operator, without_updates
from backthrough.loops.symbolic.entries import called
from backthrough.loops.symbolic.stops import Refusal

_MOST_KNOWN = 8192


class Effects(NamedTuple):
    draws: bool
    writes: tuple[int, ...]  # These are the places, among its tensors, of those that it changes.
    operators: frozenset[str]
    reads_values: bool
    # It copies the numbers of these out of a list, as `torch.tensor([a, b])` does.
    listed: tuple[int, ...] = ()


_known: dict[Hashable, Effects] = {}


def memory_of(tensor: Tensor) -> int:
    """Tensors that may overlap get the same number."""
    return tensor.untyped_storage().data_ptr() or id(tensor)


def effects_of(
    func: Any, arguments: Any, options: Any, reads: list[int], values: Sequence[Tensor]
) -> Effects:
    key = func, arguments, options, *[(values[slot].dtype, values[slot].ndim) for slot in reads]
    if (known := _known.get(key)) is None:
        with torch.no_grad():
            copies = {slot: values[slot].clone() for slot in reads}
            with _Inspector() as inspector:
                called(func, arguments, options, copies)
        writes = tuple(k for k, slot in enumerate(reads) if memory_of(copies[slot]) in inspector.written)
        # Such a copy takes no operator. All that shows is a new tensor, and that none has met the old ones.
        unmet = (
            k for k, slot in enumerate(reads) if inspector.lifts and id(copies[slot]) not in inspector.met
        )
        listed = tuple(k for k in unmet if reads[k] not in arguments)
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        known = _known[key] = Effects(
            inspector.draws,
            writes,
            frozenset(inspector.operators),
            inspector.reads_values or bool(listed),
            listed,
        )
    return known


class _Inspector(torch_private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reads_values, self.lifts, self.met = False, False, set[int]()
        self.draws, self.written, self.operators = False, set[int](), set[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            kind = operator(without_updates(func, args)[0])
        except Unsupported as cause:
            raise Refusal(str(cause)) from None
        self.draws |= torch.Tag.nondeterministic_seeded in func.tags
        self.operators.add(kind.name)
        self.lifts |= func is torch.ops.aten.lift_fresh.default
        replaced((args, kwargs), Tensor, lambda tensor: self.met.add(id(tensor)))
        by_number = kind.name == "index" and all(each.dtype is torch.int64 for each in tensors_in(args[1]))
        self.reads_values |= kind.reads_values and not by_number
        if kind.in_place:
            self.written.add(memory_of(args[0]))
        return func(*args, **(kwargs or {}))
