"""These formulas find an index, or read and write at one.

No index ever becomes an address. It is compared with every place along its axis, and the mask of hits chooses.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.tracing.checks import require

_MOST_OF_TOP = 16
_MOST_IN_TABLE = 1 << 22  # Each row is looked up by a product with the whole table, so all of them count.
_MOST_TERMS = 1 << 25  # This is for the whole batch.

Indices = Sequence[Tensor | None]


def places(size: int, like: Tensor) -> Tensor:
    return torch.arange(size, device=like.device)


def hits(index: Tensor, size: int) -> Tensor:
    """Add a last axis of this size, which is true at the index."""
    return _in_range(index, size)[..., None] == places(size, index)


def _in_range(index: Tensor, size: int, from_end: bool = False) -> Tensor:
    require((index >= -size * from_end) & (index < size), "meets an index that is out of range")
    return torch.where(index < 0, index + size, index) if from_end else index


def picked(chosen: Tensor, x: Tensor, dim: int = -1) -> Tensor:
    """Add up what is chosen along an axis. An infinity or a NaN elsewhere plays no part."""
    if math.prod(map(max, chosen.shape[::-1], x.shape[::-1])) > _MOST_TERMS:
        raise Unsupported("indexes a tensor that is too large to search")
    if x.dtype is torch.bool:
        return (chosen & x).any(dim)
    return torch.where(chosen, x, 0).sum(dim, dtype=x.dtype)


def _along(x: Tensor, dim: int) -> Tensor:
    """Number the places along one axis of x."""
    return places(x.shape[dim], x)[(..., *[None] * (x.dim() - 1 - dim % x.dim()))]


def first_extreme(x: Tensor, dim: int = -1, extreme: Callable[..., Tensor] = torch.amax) -> Tensor:
    """Find the first place of the extreme along an axis. A NaN counts as the extreme."""
    x = x.detach()
    tied = (x == extreme(x, dim, True)) | (x != x)
    return -torch.where(tied, -_along(x, dim), -x.shape[dim]).amax(dim)


def _place_of(
    extreme: Callable[..., Tensor], x: Tensor, dim: int | None = None, keepdim: bool = False
) -> Tensor:
    return first_extreme(x.flatten() if dim is None else x, dim or 0, extreme)


def _with_place(extreme: Callable[..., Tensor], x: Tensor, dim: int, keepdim: bool = False) -> list[Tensor]:
    index = first_extreme(x, dim, extreme)
    return [picked(index.unsqueeze(dim) == _along(x, dim), x, dim), index]


def _top(x: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Tensor]:
    if not (0 < k <= _MOST_OF_TOP and sorted):
        raise Unsupported(f"calls topk unsorted, or for more than {_MOST_OF_TOP} values")
    x = x.movedim(dim, -1)
    rest, values, indices = (x if largest else -x).detach(), [], []
    for _ in range(k):
        best = rest == rest.amax(-1, True)
        require(best.sum(-1) == 1, "meets a tie or a NaN in topk, whose order only PyTorch knows")
        values.append(picked(best, x))
        indices.append(torch.where(best, places(x.shape[-1], x), 0).amax(-1))
        rest = torch.where(best, -math.inf if x.is_floating_point() else rest.amin(-1, True) - 1, rest)
    return [torch.stack(each, -1).movedim(-1, dim) for each in (values, indices)]


def _cut_to(x: Tensor, shape: Sequence[int], but: int | None = None) -> Tensor:
    for dim, size in enumerate(shape):
        x = x if dim == but or size == x.shape[dim] else x.narrow(dim, 0, size)
    return x


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Tensor:
    if sparse_grad or not x.dim() == index.dim() > 0:
        raise Unsupported("calls gather without axes, or for a sparse gradient")
    dim %= x.dim()
    return picked(hits(index, x.shape[dim]), _cut_to(x, index.shape, dim).movedim(dim, -1).unsqueeze(dim))


def _arriving(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """Add to the shape of x a last axis, which says which of the indices along `dim` name each place."""
    if not x.dim() == index.dim() > 0 or _cut_to(x, index.shape, dim % x.dim()) is not x:
        raise Unsupported("scatters into a part of a tensor")
    return hits(index, x.shape[dim]).transpose(dim % x.dim(), -1)


def _sent(arriving: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return picked(arriving, _cut_to(source, index.shape).movedim(dim, -1).unsqueeze(dim % index.dim()))


def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor | float, reduce: str | None = None) -> Tensor:
    if reduce:
        raise Unsupported("calls scatter with a reduction")
    arriving = _arriving(x, dim, index)
    if not isinstance(source, Tensor):
        return x.masked_fill(arriving.any(-1), source)
    if index.shape[dim] > 1:
        require(arriving.sum(-1) < 2, "scatters two values to one place")
    return torch.where(arriving.any(-1), _sent(arriving, dim, index, source), x)


def _scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return x + _sent(_arriving(x, dim, index), dim, index, source)


def _looked_up(table: Tensor, chosen: Tensor) -> Tensor:
    if chosen.numel() * table.shape[1] > _MOST_IN_TABLE:
        raise Unsupported("looks up rows of a table so large that PyTorch is the faster")
    rows = chosen.to(table.dtype) @ table
    require(rows == rows, "looks up a row of a table that is not finite")
    return rows


def _embedding(table: Tensor, index: Tensor, padding: int = -1, *options: bool) -> Tensor:
    if any(options):
        raise Unsupported("calls embedding for a sparse or scaled gradient")
    rows = _looked_up(table, hits(index, len(table)))
    return rows if padding < 0 else torch.where(index[..., None] == padding, rows.detach(), rows)


def _given(x: Tensor, indices: Indices) -> tuple[dict[int, Tensor], torch.Size, bool]:
    """Return the index of each axis and their common shape, and whether the first, as in `x[rows, i]`, only counts.

    Such an index is left out, as each row then keeps to itself.
    """
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype not in (torch.int32, torch.int64) for index in given.values()):
        raise Unsupported("indexes by a mask")
    shape, rows = torch.broadcast_tensors(*given.values())[0].shape, given.get(0)
    if len(given) > 1 and isinstance(rows, nn.Parameter) and rows.shape == (len(x), *[1] * (len(shape) - 1)):
        require(rows.flatten() == places(len(x), x), "indexes by rows that are not 0, 1, 2 and so on")
        return {dim: index for dim, index in given.items() if dim}, shape, True
    return given, shape, False


def _index(x: Tensor, indices: Indices) -> Tensor:
    given, shape, by_row = _given(x, indices)
    dims, count = list(given), len(given)
    flat = reduce(
        lambda before, dim: before * x.shape[dim] + _in_range(given[dim], x.shape[dim], from_end=True),
        dims[1:],
        _in_range(given[dims[0]], x.shape[dims[0]], from_end=True),
    )
    table = x.movedim(dims, list(range(-count, 0))).flatten(-count)
    chosen = flat.expand(shape)[..., None] == places(table.shape[-1], x)
    rest, own = table.dim() - 1, len(shape) - by_row
    if isinstance(x, nn.Parameter) and x.is_floating_point() and rest and not by_row and dims[0] == 0:
        return torch.unflatten(_looked_up(table.flatten(0, -2).T, chosen), -1, table.shape[:-1])
    if by_row:
        chosen = chosen[(slice(None), *[None] * (rest - 1))]
    found = picked(chosen, table[(..., *[None] * own, slice(None))])
    # The indices' axes take the place of those that they index, or come first if those lie apart.
    first = 1 if by_row else dims[0] if dims[-1] - dims[0] < count else 0
    return found.movedim(list(range(rest, rest + own)), list(range(first, first + own)))


def _index_put(x: Tensor, indices: Indices, value: Tensor, accumulate: bool = False) -> Tensor:
    first = indices[0]
    if len(indices) == 1 and first is not None and first.dtype is torch.bool:
        if value.dim() > x.dim() - first.dim() and len(value) != 1:
            raise Unsupported("writes as many values as a mask picks")
        chosen = first[(..., *[None] * (x.dim() - first.dim()))]
        value = value.reshape(value.shape[1:]) if value.dim() > x.dim() - first.dim() else value
    else:
        given, shape, by_row = _given(x, indices)
        if len(shape) != by_row:
            raise Unsupported("writes at several indices of one row; use scatter")
        masks = []
        for dim, index in given.items():
            index = _in_range(index, x.shape[dim], from_end=True)
            masks.append(index[(..., *[None] * (x.dim() - index.dim()))] == _along(x, dim))
        chosen = reduce(torch.logical_and, masks)
        kept = [size for dim, size in enumerate(x.shape) if dim not in given]
        value = value.reshape(value.shape[max(value.dim() - len(kept), 0) :]).expand(kept)
        value = reduce(Tensor.unsqueeze, given, value)
    return torch.where(chosen, x + value if accumulate else value, x)


def _slice_scatter(
    x: Tensor, part: Tensor, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Tensor:
    size = x.shape[dim]
    taken, x, part = range(size)[start:end:step], x.movedim(dim, -1), part.movedim(dim, -1)
    if step == 1:
        pieces = [x[..., : taken.start], part, x[..., taken.stop :]]
    else:
        pieces = [x[..., : taken.start]]
        for k, at in enumerate(taken):
            pieces += [part[..., k : k + 1], x[..., at + 1 : at + step if at != taken[-1] else size]]
    return torch.cat(pieces, -1).movedim(-1, dim)


def _select_scatter(x: Tensor, part: Tensor, dim: int, index: int) -> Tensor:
    index %= x.shape[dim]
    return _slice_scatter(x, part.unsqueeze(dim), dim, index, index + 1)


def _triangle(keeps: Callable[..., Tensor], x: Tensor, diagonal: int = 0) -> Tensor:
    return x.masked_fill(~keeps(x.new_ones(x.shape[-2:], dtype=torch.bool), diagonal), 0)


def _diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    if offset:
        raise Unsupported("calls diag_embed with an offset")
    apart = ~torch.eye(x.shape[-1], dtype=torch.bool, device=x.device)
    return x[..., None].masked_fill(apart, 0).movedim([-2, -1], [dim1, dim2])


def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return _index(x, [*[None] * (dim % x.dim()), _in_range(index, x.shape[dim])])


REWRITES: dict[str, Callable[..., Any]] = {
    "argmax": partial(_place_of, torch.amax),
    "argmin": partial(_place_of, torch.amin),
    "max": partial(_with_place, torch.amax),
    "min": partial(_with_place, torch.amin),
    "topk": _top,
    "gather": _gather,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "embedding": _embedding,
    "index": _index,
    "index_select": _index_select,
    "index_put": _index_put,
    "slice_scatter": _slice_scatter,
    "select_scatter": _select_scatter,
    "tril": partial(_triangle, torch.tril),
    "triu": partial(_triangle, torch.triu),
    "diag_embed": _diag_embed,
    "trace": lambda x: x.diagonal().sum(),
}
