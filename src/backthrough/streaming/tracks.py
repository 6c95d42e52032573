"""A track is a sequence as one step of a stream sees it, and a memory holds what tracks need of earlier steps."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from backthrough.engine import torch_private
from backthrough.engine.tracing.integers import INTEGERS
from backthrough.engine.tracing.views import AcrossBatch
from backthrough.streaming.model import Refusal


class Track(NamedTuple):
    """At step t, `now` is the position t + lead of the sequence.

    Padding on the left makes the lead positive, and `before` then stacks those first positions. It is right only at
    the first step. With a negative lead, `now` means nothing until the step −lead.
    """

    now: Tensor  # It has the sequence's axes, with one position on that of time.
    before: Tensor
    lead: int
    inner: int = (
        1  # Where time shares its axis, as in (B · T · heads, d), a position has so many places in a row.
    )

    @staticmethod
    def of(now: Tensor) -> "Track":
        return Track(now, now.new_zeros(0, *now.shape), 0)

    def without_first(self, count: int) -> "Track":
        return self._replace(before=self.before[count:], lead=self.lead - count)


class Memory:
    """Each state is a row for each stream, and starts as zeros. Without `rows`, states are made as they are met."""

    def __init__(self, streams: int, rows: Mapping[Hashable, Tensor] | None = None) -> None:
        self.streams, self.old, self.new = streams, dict(rows or {}), dict[Hashable, Tensor]()
        self._axes: list[int] = []

    def recall(self, first: Tensor, leading: int = 0) -> tuple[int, Tensor]:
        """Return a new state's number and its value, which is `first` at the first step.

        So many `leading` axes are known not to be that of the streams.
        """
        if first.dtype not in (torch.float32, torch.bool, *INTEGERS):
            raise Refusal(f"keeps a state of {first.dtype}", "A stream computes in float32.")
        number, axis = len(self._axes), self._axis(first, leading)
        self._axes.append(axis)
        start = self._rows(first, axis)
        rows = self.old.setdefault(number, torch.zeros(start.shape))
        recorder = torch_private.current_dispatch_mode()
        if not recorder or recorder.varies(first) or first.any():
            rows = torch.where(self._reached(1), rows, start)
        return number, _tensor(rows, first, axis)

    def keep(self, number: int, value: Tensor) -> None:
        self.new[number] = self._rows(value, self._axes[number])

    def past(self, track: Track, count: int) -> Tensor:
        """Stack the `count` positions that precede `track.now`, oldest first."""
        known = track.before[-count:]
        first = torch.cat([known.new_zeros(count - len(known), *track.now.shape), known])
        number, past = self.recall(first, leading=1)
        self.keep(number, torch.cat([past[1:], track.now[None]]) if count > 1 else track.now[None])
        return past

    def delayed(self, track: Track, lead: int) -> Track:
        """Return the same sequence with a lead that is no greater."""
        if lead == track.lead:
            return track
        return Track(self.past(track, track.lead - lead)[0], track.before[: max(lead, 0)], lead, track.inner)

    def first_position(self, track: Track) -> Tensor:
        if track.lead < 0:
            raise Refusal("looks ahead: every step reads one that is not the first")
        number, held = self.recall(track.before[0] if track.lead else track.now)
        self.keep(number, held)
        return held

    def prepended(self, track: Track, positions: Tensor, uniform: bool) -> Track:
        """Put these positions in front. If they are `uniform`, they are all equal."""
        now, lead = track.now, track.lead + len(positions)
        if track.lead >= 0:
            return track._replace(before=torch.cat([positions, track.before]), lead=lead)
        if not uniform and track.lead < -1:
            raise Refusal("cuts the first steps off a sequence, and joins others on", "Use pad for that.")
        axis = self._axis(now, 0)
        rows = torch.where(self._reached(-track.lead), self._rows(now, axis), self._rows(positions[-1], axis))
        return track._replace(now=_tensor(rows, now, axis), before=positions[: max(lead, 0)], lead=lead)

    def _reached(self, step: int) -> Tensor:
        """Say for each stream whether it has taken so many steps. The count stops there, so it never overflows."""
        count = self.old.setdefault(("steps", step), torch.zeros(self.streams, 1))
        self.new["steps", step] = (count + 1).clamp(max=step)
        return count >= step

    def _axis(self, tensor: Tensor, leading: int) -> int:
        """Guess which axis has the streams. If that is wrong, the compiler finds that the step mixes them."""
        if self.streams == 1:
            return 0
        axes = [axis for axis in range(leading, tensor.dim()) if tensor.shape[axis] % self.streams == 0]
        if not axes:
            raise AcrossBatch
        return min(axes, key=lambda axis: tensor.shape[axis] != self.streams)

    def _rows(self, tensor: Tensor, axis: int) -> Tensor:
        return (tensor.movedim(axis, 0) if axis else tensor).reshape(self.streams, -1).float()


def _tensor(rows: Tensor, like: Tensor, axis: int) -> Tensor:
    shape = (*like.shape[axis : axis + 1], *like.shape[:axis], *like.shape[axis + 1 :])
    tensor = rows.reshape(shape).to(like.dtype)
    return tensor.movedim(0, axis) if axis else tensor
