"""Take one step of a model, by making each call of its outline on one position.

A call either treats each position alone, or has a rule here that says what it needs of earlier steps. So the step
is right by construction, for any data and any length, and whatever has no rule is refused.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from backthrough.engine.torch_private import named_arguments
from backthrough.engine.tracing.calls import Call, Ref, replaced
from backthrough.streaming import framewise
from backthrough.streaming.model import Refusal
from backthrough.streaming.outline import Growing, Outline, has_growing
from backthrough.streaming.recording import FRAME, LAST, NO_END, SERIES, STATE
from backthrough.streaming.tracks import Memory, Track
from backthrough.wording import counted

_PAD_LEFT = "Pad on the left only, by (kernel size − 1) · dilation for a convolution."

Inners = dict[Ref, list[int]]  # The first step fills this in, by each call's first result.


def take_step(outline: Outline, frame: Tensor, memory: Memory, inners: Inners) -> Tensor:
    """Return the output's frame, and leave the new states in `memory`."""
    step, output = _Step(outline, memory, inners), outline.output
    step.values[outline.input] = Track.of(frame.unsqueeze(outline.axes[outline.input].axis))
    for call in outline.calls:
        try:
            step.values.update(zip(call.results, step.results(call), strict=True))
        except Refusal as refusal:
            refusal.place = outline.places.get(call.results[0].number)
            raise
    axis, size, extra = outline.axes[output]
    if size != 1:
        raise Refusal(f"returns {size} places on one axis for each step", "Give time an axis of its own.")
    if extra:
        raise Refusal(
            f"returns {counted(abs(extra), 'step')} {'more' if extra > 0 else 'fewer'} than it takes",
            _PAD_LEFT,
        )
    return step.on_time(output).squeeze(axis)


class _Step:
    def __init__(self, outline: Outline, memory: Memory, inners: Inners) -> None:
        self.outline, self.axes, self.memory, self.inners = outline, outline.axes, memory, inners
        self.values: dict[Ref, Any] = dict(outline.tensors)  # A sequence has a Track, and all else a tensor.
        self.states: dict[Ref, int] = {}
        self.warm_up = 0  # A layer reads so many steps of padding, and a stream then runs that far behind.

    def on_time(self, ref: Ref) -> Tensor:
        """Return the position t of a sequence at the step t."""
        if -self.warm_up <= (track := self.values[ref]).lead < 0:
            advice = "Give it the state that the padding leaves, as its first state."
            raise Refusal("warms a layer or a scan up on padding, and then cuts those steps off", advice)
        if track.lead < 0:
            raise Refusal(f"looks ahead by {counted(-track.lead, 'step')}", _PAD_LEFT)
        return self.memory.delayed(track, 0).now

    def results(self, call: Call) -> Sequence[Tensor | Track]:
        if call.name in (FRAME, STATE, SERIES, LAST):
            return [self._mark(call.name, call.results[0], *call.args)]
        timed = [ref for ref in call.reads if ref in self.axes]
        if not timed and call.results[0] not in self.axes and not has_growing(call):
            return framewise.run(self.outline, call, self.values, 1)
        found = None
        if len(timed) == 1 and self.axes[timed[0]].size == 1:
            found = self._along_time(call, timed[0], named_arguments(call.op, call.args, call.kwargs))
        return self._framewise(call, timed) if found is None else [found]

    def _mark(self, name: str, result: Ref, ref: Ref, *pairs: Ref) -> Tensor | Track:
        if name == LAST:
            raise Refusal("looks ahead: its output reads the state after the last step")
        if name != STATE and self.axes.get(ref if name == FRAME else result, (None,))[:2] != (0, 1):
            raise Refusal(
                "runs a layer or a scan along an axis that is not time", "Check `time` and batch_first."
            )
        if name == FRAME:
            lead, extra = self.values[ref].lead, self.axes[ref].extra
            if extra <= lead < 0:
                cause = f"runs a layer or a scan on {counted(-extra, 'step')} fewer than it takes"
                raise Refusal(cause, "Pad on the left before the layer.")
            self.warm_up = max(self.warm_up, lead)
            return self.on_time(ref)[0]
        if ref in self.axes or any(each in self.axes for each in pairs):
            raise Refusal("looks ahead: a state or a step's output holds a whole sequence")
        if name == STATE:
            self.states[result], value = self.memory.recall(self.values[ref])
            return value
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            self.memory.keep(self.states[old], self.values[new])
        return Track.of(self.values[ref][None])

    def _framewise(self, call: Call, timed: list[Ref]) -> list[Track]:
        outline, first = self.outline, call.results[0]
        if first not in self.inners:
            self.inners[first] = framewise.inners(outline, call, self.values)
        # What is made from no sequence is the same at every position, so it can have any lead.
        lead = min([self.values[ref].lead for ref in timed] or [max(self.axes[first].extra, 0)])
        tracks = {ref: self.memory.delayed(self.values[ref], lead) for ref in dict.fromkeys(timed)}
        nows = framewise.run(outline, call, self.values | {ref: each.now for ref, each in tracks.items()}, 1)
        made = [
            Track.of(now)._replace(lead=lead, inner=n)
            for now, n in zip(nows, self.inners[first], strict=True)
        ]
        if lead <= 0:
            return made
        early = {
            ref: framewise.joined(each.before, self.axes[ref].axis, each.inner)
            for ref, each in tracks.items()
        }
        befores = framewise.run(outline, call, self.values | early, lead)
        return [
            track._replace(before=framewise.stacked(before, self.axes[ref].axis, track.inner, lead))
            for ref, track, before in zip(call.results, made, befores, strict=True)
        ]

    def _along_time(self, call: Call, ref: Ref, named: dict[str, Any]) -> Tensor | Track | None:
        """Apply the rule for this call, if it has one and works along time."""
        axis, rank = self.axes[ref].axis, len(ref.shape)
        track: Track = self.values[ref]
        if call.name in ("slice", "select") and named["dim"] % rank == axis:
            return self._cut(ref, call.results[0], named)
        if has_growing(call) or call.results[0] not in self.axes:
            return None
        if call.name == "cat" and named["dim"] % rank == axis:
            parts = [each for each in named["tensors"] if 0 not in each.shape]
            place = parts.index(ref)
            self._check_end(ref, len(parts) - 1 - place)
            track = track._replace(now=track.now.to(call.results[0].dtype))
            for part in reversed(parts[:place]):
                positions = framewise.stacked(self.values[part], axis, 1, part.shape[axis])
                track = self.memory.prepended(track, positions, uniform=False)
            return track
        if call.name == "constant_pad_nd":
            pads = [*named["pad"], *[0] * 2 * rank][: 2 * rank]
            place = 2 * (rank - 1 - axis)
            left, right = pads[place : place + 2]
            if any(others := [*pads[:place], 0, 0, *pads[place + 2 :]]):
                now, before = (functional.pad(each, others, value=named["value"]) for each in track[:2])
                track = Track(now, before, track.lead)
            return self._padded(ref, track, left, right, torch.full_like(track.now, named["value"]))
        if call.name == "replication_pad1d" and axis == rank - 1:
            left, right = named["padding"]
            return self._padded(ref, track, left, right, self.memory.first_position(track))
        if call.name == "convolution" and ref == named["input"] and axis >= 2 and not named["transposed"]:
            return self._convolution(ref, replaced(named, Ref, self.values.__getitem__))
        return None

    def _cut(self, ref: Ref, result: Ref, named: dict[str, Any]) -> Tensor | Track:
        (axis, _, extra), track = self.axes[ref], self.values[ref]
        if named.get("index") == 0:
            return self.memory.first_position(track).squeeze(axis)
        start, end = named.get("start"), named.get("end")
        start = 0 if start in (None, -NO_END) else start
        if (start, end) == (0, 1):
            return self.memory.first_position(track)
        if isinstance(start, Growing) and start.slope == -1:
            start = max(extra + start.offset, 0)
        fixed_end = isinstance(end, int) and 0 <= end < NO_END
        if result not in self.axes or fixed_end or isinstance(start, Growing) or start < 0:
            raise Refusal("looks ahead, or counts steps: it takes a fixed part of the sequence")
        found: Track = track.without_first(start)
        return found

    def _check_end(self, ref: Ref, added: int) -> None:
        """What is added on the right is never computed, so it must lie past the last step."""
        if added > 0 and self.values[ref].lead > self.axes[ref].extra:
            raise Refusal("looks ahead: it replaces the last steps of a sequence")

    def _padded(self, ref: Ref, track: Track, left: int, right: int, filler: Tensor) -> Track:
        self._check_end(ref, right)
        if left <= 0:
            return track.without_first(-left)
        return self.memory.prepended(track, filler.expand(left, *filler.shape), uniform=True)

    def _convolution(self, ref: Ref, named: dict[str, Any]) -> Track:
        axis, track, weight = self.axes[ref].axis, self.values[ref], named["weight"]
        own, count = axis - 2, weight.dim() - 2
        stride, padding, dilation = (
            list(named[name] * count)[:count] for name in ("stride", "padding", "dilation")
        )
        track = self._padded(ref, track, padding[own], padding[own], torch.zeros_like(track.now))
        span, padding[own] = (weight.shape[axis] - 1) * dilation[own], 0

        def convolved(frames: Tensor, dilation: list[int]) -> Tensor:
            x = framewise.joined(frames, axis, 1)
            return torch.convolution(
                x, weight, named["bias"], stride, padding, dilation, False, [0] * count, named["groups"]
            )

        taps = track.now[None]
        if span:
            taps = torch.cat([self.memory.past(track, span)[:: dilation[own]], taps])
        if count == 1:
            now = _filtered(taps[..., 0], weight, named["bias"], named["groups"])[..., None]
        else:
            now = convolved(taps, [*dilation[:own], 1, *dilation[own + 1 :]])
        made = Track.of(now)._replace(lead=track.lead - span)
        if made.lead <= 0:
            return made
        return made._replace(before=framewise.stacked(convolved(track.before, dilation), axis, 1, made.lead))


def _filtered(taps: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """Give one position of a convolution in one dimension, from its taps (K, B, channels)."""
    if groups == 1:
        return functional.linear(taps.transpose(0, 1).flatten(1), weight.transpose(1, 2).flatten(1), bias)
    taps, weight = taps.unflatten(2, (groups, -1)), weight.unflatten(0, (groups, -1))
    if taps.shape[3] == 1:
        y = (taps * weight.permute(3, 2, 0, 1)).sum(0)
    else:
        y = torch.einsum("kbgc,gock->bgo", taps, weight)
    return y.flatten(1) if bias is None else y.flatten(1) + bias
