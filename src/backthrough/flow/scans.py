"""Run a `bt.scan` as a plain loop, with the graph cut between its steps.

A step may close over anything, so it is not replayed. Its own graph gives the slopes, one step at a time.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate
from string import ascii_lowercase
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.watching import FlatScan
from backthrough.errors import InputError
from backthrough.flow.calls import Call, Scan, as_leaf


def closed_up(live: Tensor) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """Give the index that moves each sequence's live steps of (T, B, ...) to the front, and `live` after it."""
    index = live.logical_not().to(torch.int8).argsort(dim=0, stable=True), torch.arange(live.shape[1])
    return index, live[index]


def can_follow(given: FlatScan) -> bool:
    """Say whether a scan has any step, and any state that a gradient could pass along."""
    return given.steps > 0 and any(map(_is_real, given.states))


def run_scan(name: str, given: FlatScan) -> tuple[Scan, tuple[list[Any], list[Tensor]]]:
    """Return the record of a scan, and its results. Its first axis is the batch if no step mixes along that."""
    leading = {state.shape[:1] for state in given.states if _is_real(state)}
    try:
        if len(leading) == 1 and (shape := leading.pop()) and shape[0] > 1:
            with suppress(_RowsMix):
                return _Run(name, given, shape[0]).finish()
        return _Run(name, given, 1).finish()
    except Unsupported as cause:
        raise InputError(f"The step of {name} {cause}, so its gradient cannot be followed.") from None


class _RowsMix(Exception):
    pass


class _Run:
    def __init__(self, name: str, given: FlatScan, batch: int) -> None:
        self.given, self.batch = given, batch
        self.times = range(given.steps)[:: -1 if given.reverse else 1]
        live = torch.ones(given.steps, batch, dtype=torch.bool)
        if given.lengths is not None and len(given.lengths) == batch:
            live = torch.tensor(self.times)[:, None] < given.lengths.cpu()
        keys = given.keys or (["h"] if len(given.states) == 1 else map(_letters, range(len(given.states))))
        widths = {key: s.numel() // batch for key, s in zip(keys, given.states, strict=True) if _is_real(s)}
        ends = accumulate(widths.values())
        parts = {key: slice(end - width, end) for (key, width), end in zip(widths.items(), ends, strict=True)}
        self.scan = Scan(name, parts, live, has_input=any(map(self._is_cut, self._inputs(0))))

    def finish(self) -> tuple[Scan, tuple[list[Any], list[Tensor]]]:
        states, xs = self._cut(self.given.states, self._inputs(0))
        history = []
        for count, time in enumerate(self.times, 1):
            # An idle row's step may be undefined, so no gradient may come back through it.
            new, ys = self.given.step(xs, [self._while_live(time, s, _detached(s)) for s in states])
            held = [self._while_live(time, after, before) for after, before in zip(new, states, strict=True)]
            states, xs = self._cut(held, self._inputs(min(count, len(self.times) - 1)))
            self._check_rows(count)
            # An output that is a new state must come from after the cut, or that would miss its gradient.
            after_cut = dict(zip(map(id, new), states, strict=True))
            history.append([self._while_live(time, after_cut.get(id(y), y), 0) for y in ys])
        return self.scan, (states, [torch.stack(y) for y in zip(*history[:: self.times.step], strict=True)])

    def _inputs(self, count: int) -> list[Tensor]:
        time = self.times[count]
        return [self._while_live(time, x[time], 0) for x in self.given.xs]

    def _while_live(self, time: int, value: Any, otherwise: Any) -> Any:
        if self.given.lengths is None:
            return value
        live = (time < self.given.lengths).to(value.device).view(-1, *[1] * (value.dim() - 1))
        return torch.where(live, value, torch.as_tensor(otherwise).to(value))

    def _is_cut(self, value: Any) -> bool:
        return _is_real(value) and (self.batch == 1 or value.shape[:1] == (self.batch,))

    def _cut(self, states: list[Any], xs: list[Tensor]) -> tuple[list[Any], list[Tensor]]:
        initial, final, states = self._through_leaf(states)
        if not final.isfinite().all():
            raise InputError(
                f"The state of {self.scan.name} is not finite, so its gradient cannot be measured."
            )
        if self.scan.has_input:
            x, output, xs = self._through_leaf(xs)
        else:
            x = initial.new_zeros(1, self.batch, 1)
            output = as_leaf(x)
        lengths = torch.ones(self.batch, dtype=torch.int64)
        self.scan.cuts.append(Call(self.scan.name, [], 1, x, initial, lengths, output, final, scan=self.scan))
        return states, xs

    def _through_leaf(self, values: list[Any]) -> tuple[Tensor, Tensor, list[Any]]:
        """Join tensors as (1, B, width), cut the graph there, and take them apart again from the leaf."""
        chosen = [value for value in values if self._is_cut(value)]
        joined = torch.cat([value.reshape(1, self.batch, -1) for value in chosen], -1)
        leaf = as_leaf(joined)
        pieces = iter(leaf.split([value.numel() // self.batch for value in chosen], -1))

        def anew(value: Tensor) -> Tensor:
            piece: Tensor = next(pieces).reshape(value.shape)
            return piece.to(value.dtype).clone(memory_format=torch.contiguous_format)

        return joined, leaf, [anew(value) if self._is_cut(value) else value for value in values]

    def _check_rows(self, count: int) -> None:
        """Half of the rows must send no gradient to the other half. The halves change from step to step."""
        before, after = self.scan.cuts[-2], self.scan.cuts[-1].initial
        if self.batch == 1 or not after.requires_grad:
            return
        noise = torch.Generator().manual_seed(count)
        half = (torch.randperm(self.batch, generator=noise) % 2 == 0).to(after.device)
        pull = torch.rand(after.shape, generator=noise).to(after) * half[:, None]
        leaves: Sequence[Tensor] = before.output, before.final
        for gradient in torch.autograd.grad(after, leaves, pull, retain_graph=True, materialize_grads=True):
            if gradient[:, ~half].nan_to_num().any():
                raise _RowsMix


def _is_real(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.numel() > 0


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def _letters(place: int) -> str:
    return ascii_lowercase[place % 26] * (place // 26 + 1)
