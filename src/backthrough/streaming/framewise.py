"""Run a recorded call on a few positions, and find out whether it treats each of them alone."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.torch_private import named_arguments
from backthrough.engine.tracing.calls import FILL, Call, Ref, replaced, tensors_in
from backthrough.streaming.model import Refusal
from backthrough.streaming.outline import Growing, Outline, has_growing
from backthrough.streaming.tracks import Track

_POSITIONS = 5
_TAKES_SIZES = {FILL, "view", "_unsafe_view", "expand", "repeat", "native_group_norm"}
_MOVES_AXES = {"unsqueeze", "squeeze", "transpose", "permute", "stack"}
_WINDOWS = "kernel_size", "dilation", "padding"
_BY_POSITION = {"tril", "triu"}
_DIVIDES = {"div", "floor_divide", "remainder", "fmod"}


def run(outline: Outline, call: Call, values: Mapping[Ref, Tensor], positions: int) -> list[Tensor]:
    """Make the call as if each sequence had so many positions."""
    sized = replaced((call.args, call.kwargs), Growing, lambda number: number.slope * positions)
    args, kwargs = replaced(sized, Ref, values.__getitem__)
    if call.name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
        made = args[0]
    else:
        made = call.op(args[0].clone(), *args[1:], **kwargs) if call.in_place else call.op(*args, **kwargs)
    shapes = [outline.shape(ref, positions) for ref in call.results]
    return [
        tensor if tensor.shape == shape else tensor.reshape(shape)
        for tensor, shape in zip(tensors_in(made), shapes, strict=True)
    ]


def joined(frames: Tensor, axis: int, inner: int) -> Tensor:
    """Turn a stack of positions into the tensor that the model has."""
    return torch.unflatten(frames, axis + 1, (-1, inner)).movedim(0, axis + 1).flatten(axis, axis + 2)


def stacked(tensor: Tensor, axis: int, inner: int, positions: int) -> Tensor:
    """Undo `joined`."""
    return (
        torch.unflatten(tensor, axis, (-1, positions, inner)).movedim(axis + 1, 0).flatten(axis + 1, axis + 2)
    )


def inners(outline: Outline, call: Call, values: Mapping[Ref, Tensor | Track]) -> list[int]:
    """Return the `inner` of each result, or refuse a call that does not treat each position alone.

    A call that names the axis of time is refused at once. Any other is made on random positions, together and one
    by one. Unlike a whole model, one operator hides no threshold or delay from such a trial.
    """
    tracks = {ref: value for ref in call.reads if isinstance(value := values[ref], Track)}
    mixes = Refusal(f"looks ahead, or works along time, with {call.name}", "Write a running value as a scan.")
    fills_with_length = call.name == FILL and isinstance(call.args[1], Growing)
    if fills_with_length or (has_growing(call) and call.name not in _TAKES_SIZES):
        raise Refusal(f"uses the length of the sequence or a step's position in it, with {call.name}")
    extras = {outline.axes[ref].extra if ref in outline.axes else None for ref in (*tracks, *call.results)}
    if len(extras) > 1 or call.name in _BY_POSITION or _names_time(outline, call):
        raise mixes
    fixed: dict[Ref, Any] = {ref: values[ref] for ref in call.reads}
    generator = torch.Generator().manual_seed(0)
    frames = {ref: _random(track.now, generator, call.name in _DIVIDES) for ref, track in tracks.items()}
    wholes = {ref: joined(frames[ref], outline.axes[ref].axis, tracks[ref].inner) for ref in tracks}
    try:
        together = run(outline, call, fixed | wholes, _POSITIONS)
        alone = [run(outline, call, fixed | {r: frames[r][k] for r in frames}, 1) for k in range(_POSITIONS)]
    except (RuntimeError, IndexError) as error:
        raise mixes from error
    found = []
    for ref, whole, parts in zip(call.results, together, zip(*alone, strict=True), strict=True):
        axis, size, _ = outline.axes[ref]
        tried = [track.inner for track in tracks.values()] + list(range(1, size + 1))
        fits = (n for n in tried if size % n == 0 and _equal(joined(torch.stack(parts), axis, n), whole))
        if not (inner := next(fits, 0)):
            raise mixes
        found.append(inner)
    return found


def _names_time(outline: Outline, call: Call) -> bool:
    if call.name in _MOVES_AXES or not call.reads or call.reads[0] not in outline.axes:
        return False
    axis, rank = outline.axes[call.reads[0]].axis, len(call.reads[0].shape)
    named = named_arguments(call.op, call.args, call.kwargs)
    if call.name == "constant_pad_nd":
        return any(named["pad"][2 * (rank - 1 - axis) :][:2])
    # A window along time may reach further than the trial's few positions.
    if any(isinstance(named.get(name), list) and axis >= rank - len(named[name]) for name in _WINDOWS):
        return True
    dims = [
        [value] if isinstance(value, int) else value for name, value in named.items() if name[:3] == "dim"
    ]
    return any(not each or axis in [dim % rank for dim in each] for each in dims)


def _random(like: Tensor, generator: torch.Generator, divides: bool) -> Tensor:
    """Whole numbers are 0 or 1, as they may be indices, or 1 or 2 in a division."""
    values = torch.rand(_POSITIONS, *like.shape, generator=generator)
    whole = not (like.is_floating_point() or like.is_complex())
    return (values.round() + divides if whole else values).to(like.dtype)


def _equal(one: Tensor, other: Tensor) -> bool:
    one, other = one.to(torch.complex128), other.to(torch.complex128)
    largest = float(other.abs().nan_to_num(0, 0).max()) if other.numel() else 0
    return torch.allclose(one, other, 1e-4, 1e-4 * largest, equal_nan=True)
