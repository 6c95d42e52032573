"""These rules move a tensor's values without computing anything.

Each takes its operator's arguments, under ATen's names, with a view in place of the tensor. The caller reshapes
what it returns to the shape that PyTorch gave, so no rule adds or drops axes of size one.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

from backthrough.engine.ir.nest import Nest
from backthrough.engine.tracing.views import View, joined


def _transpose(x: View, first: int = 0, second: int = -1) -> View:
    order = list(range(len(x.shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return x.permute(order)


def _slice(x: View, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> View:
    if not start and (end is None or end > 2**32) and step == 1:
        return x
    return x.take(dim, range(x.shape[dim])[start:end:step])


def _select(x: View, dim: int, index: int) -> View:
    return x.take(dim, range(index % x.shape[dim], index % x.shape[dim] + 1))


def _split_with_sizes(x: View, sizes: Sequence[int], dim: int = 0) -> list[View]:
    return [x.take(dim, range(x.shape[dim])[a:b]) for a, b in pairwise(accumulate(sizes, initial=0))]


def _split(x: View, size: int, dim: int = 0) -> list[View]:
    return _split_with_sizes(x, [size] * -(-x.shape[dim] // size), dim)


def _flip(x: View, dims: Sequence[int]) -> View:
    for dim in dims:
        x = x.take(dim, range(x.shape[dim])[::-1])
    return x


def _roll(x: View, shifts: Sequence[int], dims: Sequence[int] = ()) -> View:
    if not dims:
        for dim in range(len(x.shape)):
            x.own_axis(dim)
        x, dims = x.reshape([x.nest.size], None), [0]
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[dim]
        x = joined([x.take(dim, range(-shift % size, size)), x.take(dim, range(-shift % size))], dim)
    return x


def _diagonal(x: View, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    x = _slice(_slice(x, dim1, max(-offset, 0)), dim2, max(offset, 0))
    pair = [x.own_axis(dim1), x.own_axis(dim2)]
    x = x.permute([axis for axis in range(len(x.shape)) if axis not in pair] + pair)
    return replace(
        x, shape=(*x.shape[:-2], min(x.shape[-2:])), strides=(*x.strides[:-2], sum(x.strides[-2:]))
    )


def _repeat(x: View, repeats: Sequence[int]) -> View:
    while len(x.shape) < len(repeats):
        x = x.unsqueeze(0)
    axes = []
    for dim, times in enumerate(repeats):
        axes += [(times, 0), (x.shape[x.own_axis(dim) if times != 1 else dim], x.strides[dim])]
    shape = [times * size for times, size in zip(repeats, x.shape, strict=True)]
    return View.dense(x.node.graph.gather(x.node, Nest.of(x.offset, axes)), shape, x.batch)


def _unfold(x: View, dim: int, size: int, step: int) -> View:
    windows = x.take(dim, range(0, x.shape[dim] - size + 1, step))
    return replace(windows, shape=(*windows.shape, size), strides=(*windows.strides, x.strides[dim]))


def padded(x: View, dim: int, before: int, after: int, value: float = 0) -> View:
    """Put a value on both sides along an axis. A negative amount cuts that much off."""
    kept = x.take(dim, range(max(-before, 0), x.shape[dim] - max(-after, 0)))
    return joined([x.filled(value, dim, max(before, 0)), kept, x.filled(value, dim, max(after, 0))], dim)


def _pad(x: View, pad: Sequence[int], value: float = 0) -> View:
    for back, (before, after) in enumerate(zip(pad[::2], pad[1::2], strict=True)):
        if before or after:
            x = padded(x, -1 - back, before, after, value)
    return x


MOVES: dict[str, Callable[..., View | list[View]]] = {
    **dict.fromkeys(("clone", "alias", "view", "_unsafe_view", "squeeze"), lambda x, *_, **__: x),
    **dict.fromkeys(("t", "transpose"), _transpose),
    **dict.fromkeys(("split", "unsafe_split"), _split),
    **dict.fromkeys(("split_with_sizes", "unsafe_split_with_sizes"), _split_with_sizes),
    "unsqueeze": lambda x, dim: x.unsqueeze(dim % (len(x.shape) + 1)),
    "permute": View.permute,
    "slice": _slice,
    "select": _select,
    "unbind": lambda x, dim=0: _split(x, 1, dim),
    "flip": _flip,
    "roll": _roll,
    "diagonal": _diagonal,
    "repeat": _repeat,
    "unfold": _unfold,
    "constant_pad_nd": _pad,
}
