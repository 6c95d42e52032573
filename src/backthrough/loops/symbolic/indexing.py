"""An index that holds the step's number picks one row of a tensor at each step."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backthrough.loops.symbolic.numbers import Run, Varying, is_steady, real, values_of
from backthrough.loops.symbolic.stops import Refusal


class Rows(NamedTuple):
    """At step k, the index picks `places[k]` along an axis, or a window that starts there."""

    axis: int
    places: Sequence[int]
    window: int | None

    def first(self, tensor: Tensor) -> Tensor:
        if self.window is None:
            return tensor.select(self.axis, self.places[0])
        return tensor.narrow(self.axis, self.places[0], self.window)

    def all(self, tensor: Tensor, steps: int) -> Tensor:
        """Give the rows with time first. They are a view if they run forwards in even strides."""
        places = self.places[:steps]
        if isinstance(places, range) and places.step < 0:
            return self._replace(places=places[::-1]).all(tensor, steps).flip(0)
        if self.window is None:
            rows = tensor.movedim(self.axis, 0) if self.axis else tensor
        elif self.window == 1:
            rows = tensor.unsqueeze(0).transpose(0, self.axis + 1)
        else:
            rows = tensor.unfold(self.axis, self.window, 1).unsqueeze(0).transpose(0, self.axis + 1)
            rows = rows.transpose(self.axis + 1, -1).squeeze(-1)
        if not isinstance(places, range):
            return rows.index_select(0, torch.tensor(places, device=tensor.device))
        return rows if places == range(len(rows)) else rows[places.start : places[-1] + 1 : places.step]

    def write(self, tensor: Tensor, rest: tuple[Any, ...], values: Tensor) -> None:
        places = self.places[: len(values)]
        assert isinstance(places, range)
        if places.step < 0:
            places, values = places[::-1], values.flip(0)
        self._replace(places=places).all(tensor, len(values))[:, *rest] = values


def is_by_step(index: Any) -> bool:
    return any(map(_moves, index)) if type(index) is tuple else _moves(index)


def _moves(part: Any) -> bool:
    if type(part) is slice:
        return _moves(part.start) or _moves(part.stop)
    return type(part) is Varying and not is_steady(part)


def split(tensor: Tensor, index: Any, run: Run) -> tuple[Rows, tuple[Any, ...]]:
    """Split an index into its rows, and what is then taken from each. PyTorch too applies numbers first."""
    parts = list(index) if type(index) is tuple else [index]
    at = next(k for k, part in enumerate(parts) if _moves(part))
    if any(part is ... for part in parts[:at]):
        axis = tensor.dim() - sum(map(_axes, parts[at:]))
    else:
        axis = sum(map(_axes, parts[:at]))
    if not 0 <= axis < tensor.dim():
        raise IndexError("too many indices")
    part, size = parts[at], tensor.shape[axis]
    if type(part) is slice:
        rows, parts[at] = _windows(part, axis, size, run), slice(None)
    else:
        rows = Rows(axis, _places(parts.pop(at), size, run), None)
    whole = all(part is ... or (type(part) is slice and part == slice(None)) for part in parts)
    return rows, () if whole and len(parts) < tensor.dim() else tuple(parts)


def _axes(part: Any) -> int:
    if part is None or part is ... or type(part) is bool:
        return 0
    if isinstance(part, Tensor):
        return part.dim() if part.dtype in (torch.bool, torch.uint8) else 1
    if isinstance(part, int | slice) or (type(part) is list and all(type(each) is int for each in part)):
        return 1
    raise Refusal(f"indexes by the step and by a {type(part).__name__} at once", "Index by a tensor instead.")


def _places(number: Varying, size: int, run: Run) -> Sequence[int]:
    places = values_of(number)
    if not hasattr(places[0], "__index__"):
        raise IndexError("an index must be a whole number")
    if not (
        isinstance(places, range) and min(places[0], places[-1]) >= 0 and max(places[0], places[-1]) < size
    ):
        inside = next((k for k, place in enumerate(places) if not -size <= place < size), len(places))
        run.end_after(inside, "indexes past the end of a tensor", "")
        places = [int(place) % size for place in places[:inside]]
    return _as_range(places)


def _windows(part: slice, axis: int, size: int, run: Run) -> Rows:
    if real(part.step) not in (None, 1):
        raise Refusal("takes a slice with a stride at each step")
    ends = [values_of(end) if type(end) is Varying else [end] * run.steps for end in (part.start, part.stop)]
    spans = [slice(*pair).indices(size) for pair in zip(*ends, strict=True)]
    widths = [stop - start for start, stop, _ in spans]
    same = next((k for k, width in enumerate(widths) if width != widths[0] or width < 1), len(widths))
    run.end_after(same, "takes a slice whose length changes", "Carry a state of one size.")
    return Rows(axis, _as_range([start for start, _, _ in spans[:same]]), widths[0])


def _as_range(places: Sequence[int]) -> Sequence[int]:
    if not isinstance(places, range) and (stride := places[1] - places[0]):
        even = range(places[0], places[-1] + stride, stride)
        return even if list(even) == places else places
    return places
