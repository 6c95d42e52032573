"""The tensors that a compiled loop appends are the rows of one result, and no gradient flows from row to row.

So a row refuses to be asked for its own gradient, which would lack the path along time. It is otherwise a tensor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.torch_private import without_subclasses
from backthrough.engine.tracing.calls import replaced


@dataclass(eq=False)
class _Block:
    stacked: Tensor
    rows: int
    place: object
    used: set[int]  # A backward pass notes here the rows that it has come through.
    touched: bool = False  # Something may have changed a row, or its history.


class Row(Tensor):
    origin: tuple[_Block, int]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("retain_grad", "register_hook", "grad", "backward"):
            asked = {"grad": args[1:2], "backward": kwargs.get("inputs")}.get(name, args[0])
            replaced(asked, Row, _refuse_gradient)
        with without_subclasses():
            # Some versions of PyTorch do not tell of `backward(inputs=row)`, but leave the row retaining its gradient.
            attribute = func.__self__.__name__ if name == "__get__" else ""
            if attribute == "output_nr" or (attribute == "grad" and args[0].retains_grad):
                _refuse_gradient(args[0])
            if func in (torch.stack, torch.cat) and kwargs.keys() <= {"dim"} and args:
                return _joined(func, *args, **kwargs)
            replaced((args, kwargs), Row, _touch)
            if name in ("__repr__", "__reduce_ex__", "__deepcopy__") or len(types) > 1:
                args, kwargs = replaced((args, kwargs), Row, lambda row: row.as_subclass(Tensor))
            if len(types) == 1:
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def rows_of(stacked: Tensor, place: object, used: set[int]) -> Sequence[Tensor]:
    """Split along time. Unlike those of `unbind`, each row may be changed in place."""
    if stacked.dim() == 1:
        rows: Sequence[Tensor] = torch.ops.aten.unbind_copy(stacked)
    else:
        rows = stacked.contiguous().flatten(0, 1).unsafe_split(stacked.shape[1])
    if node := rows[0].grad_fn:
        node.register_prehook(
            lambda given: used.update(k for k, each in enumerate(given) if each is not None)
        )
        block = _Block(stacked, len(rows), place, used)
        for number, row in enumerate(rows):
            row.__class__ = Row
            row.origin = block, number  # type: ignore[attr-defined]
    return rows


def _touch(row: Row) -> None:
    row.origin[0].touched = True


def _note_use(used: set[int], span: range, gradients: Sequence[Tensor | None]) -> None:
    used.update(() if gradients[0] is None else span)


def _refuse_gradient(row: Row) -> None:
    raise RuntimeError(
        f"This tensor was appended by the compiled loop at {row.origin[0].place}, so its gradient would miss the path "
        "along time. Run the model under `with backthrough.reference():`, or use backthrough.gradient_flow."
    )


def _joined(func: Any, tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Take each stretch of untouched rows from its block, which spares autograd a node's worth of work a row."""
    origins = [each.origin if type(each) is Row else None for each in tensors]
    stretches: list[tuple[Any, ...]] = []  # Each is a block, a start and a stop, or else one tensor.
    at, axes = 0, tensors[0].dim() + (func is torch.stack)
    while at < len(tensors):
        if tensors[at].dim() != tensors[0].dim() or not -axes <= dim < axes:
            return func(tensors, dim)
        if (origin := origins[at]) is None or origin[0].touched:
            stretches.append((tensors[at],))
            at += 1
            continue
        block, start = origin
        own = range(start, min(block.rows, start + len(tensors) - at))
        if origins[at : at + len(own)] != [*zip(repeat(block), own)]:
            return func(tensors, dim)
        stretches.append((block, own.start, own.stop))
        at += len(own)
    if 4 * len(stretches) > len(tensors):
        return func(tensors, dim)
    dim, pieces = dim % axes, []
    for first, *span in stretches:
        if span:
            whole = first.stacked if span == [0, first.rows] else first.stacked[slice(*span)]
            piece = whole.movedim(0, dim)
            if piece.grad_fn:
                piece.grad_fn.register_prehook(partial(_note_use, first.used, range(*span)))
            pieces.append(piece if func is torch.stack else piece.flatten(dim, dim + 1))
        else:
            pieces.append(first.unsqueeze(dim) if func is torch.stack else first)
    return torch.cat(pieces, dim).contiguous()
