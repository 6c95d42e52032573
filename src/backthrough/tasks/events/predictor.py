"""Every cell and baseline of this task is a predictor, so that one loop scores them and one samples them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backthrough.tasks.events.steps import BLANK, Inputs, Steps
from backthrough.tasks.shared.arrays import Floats, Indices
from backthrough.training.problem import device_of

_SEQUENCES_AT_ONCE = 32
_INPUTS_AT_ONCE = 2**20
_CHANCES_AT_ONCE = 2**22


class Predictor(nn.Module):
    """`steps` reads the past, and the other methods take (N, F) of its outputs on to the next step."""

    def steps(self, inputs: Inputs, state: Any = None, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        """Give (B, T, F) outputs, and the last state."""
        raise NotImplementedError

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Give −log p of each target, in nats. In training it may be an estimate."""
        raise NotImplementedError

    def draw(self, outputs: Tensor, temperature: float, rng: np.random.Generator) -> Tensor:
        """Draw targets, and never an event that the run does not know."""
        raise NotImplementedError

    def reading_back(self, drawn: Tensor) -> Inputs:
        """Turn (B, T) of what was drawn into inputs."""
        raise NotImplementedError

    def ends(self, drawn: Tensor) -> Tensor:
        """Mark the draws that end their sequence."""
        return torch.zeros(len(drawn), dtype=torch.bool)


class Mixture(Predictor):
    """A blend gives a step the weighted mean of its members' probabilities. Their outputs lie side by side."""

    def __init__(self, members: Sequence[Any], shares: Floats) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.log_shares = torch.tensor(shares).log().float()
        self._forms: list[tuple[int, torch.dtype]] = []

    def steps(self, inputs: Inputs, state: Any = None, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        members: Any = zip(self.members, state or [None] * len(self.members), strict=True)
        outputs, states = zip(*(member.steps(inputs, own, lengths) for member, own in members), strict=True)
        self._forms = [(each.shape[-1], each.dtype) for each in outputs]
        return torch.cat([each.double() for each in outputs], -1), states

    def parted(self, outputs: Tensor) -> Iterator[tuple[Any, Tensor, Tensor]]:
        """Yield each member with its own outputs, and the logarithm of its share."""
        parts = outputs.split([width for width, _ in self._forms], -1)
        for member, own, (_, kind), share in zip(
            self.members, parts, self._forms, self.log_shares, strict=True
        ):
            yield member, own.to(kind), share

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        terms = [share - member.nll(own, targets) for member, own, share in self.parted(outputs)]
        return -torch.stack(terms).logsumexp(0)


def replay(model: Predictor, steps: Steps, members: Indices | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """Run through some sequences, or all. Yield rows and their outputs, a bounded number at a time."""
    device, rows_at_once = device_of(model), max(1, _CHANCES_AT_ONCE // steps.width)
    members = np.arange(len(steps.lengths)) if members is None else members
    order = members[np.argsort(steps.lengths[members], kind="stable")]
    for batch in np.array_split(order, -(-len(order) // _SEQUENCES_AT_ONCE)):
        span, length = max(1, _INPUTS_AT_ONCE // (len(batch) * steps.input_width)), steps.lengths[batch].max()
        state = None
        for start in range(0, length, span):
            read, wanted = steps.stretch(batch, np.arange(start, min(start + span, length)))
            real = wanted != BLANK
            outputs, state = model.steps(moved(steps.inputs(read), device), state, real.sum(1))
            yield from zip(wanted[real].split(rows_at_once), outputs[real].split(rows_at_once), strict=True)


def moved(inputs: Inputs, device: torch.device) -> Inputs:
    return tuple(each.to(device) for each in inputs)


def pick(logits: Tensor, temperature: float, rng: np.random.Generator) -> Tensor:
    """Draw from softmax(logits / temperature) along the last axis, by adding Gumbel noise."""
    return (logits + temperature * torch.from_numpy(rng.gumbel(size=logits.shape))).argmax(-1)
