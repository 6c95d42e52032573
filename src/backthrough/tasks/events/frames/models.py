"""A network gives each event of the next frame a logit, alone or in the light of the frame's other events."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backthrough.settings.events import EventsSettings
from backthrough.tasks import CellClass
from backthrough.tasks.events.predictor import Mixture, Predictor, pick
from backthrough.tasks.events.steps import Inputs
from backthrough.tasks.shared.arrays import Logits
from backthrough.tasks.shared.layers import recurrent_layer

JOINT_UNITS = 64

_DRAWS = 256  # A joint network's probabilities are means over so many frames.
_FRAMES_AT_ONCE = 2048


class FrameModel(Predictor):
    """Unless a subclass says otherwise, the outputs are logits, and events are independent given the past."""

    def forward(self, previous: Tensor, following: Tensor | None = None) -> Tensor:
        """Take (B, T, events) frames to the logits of those that follow. Only a joint network reads those."""
        return self.logits(self.steps((previous,))[0], following)

    def logits(self, outputs: Tensor, frames: Tensor | None = None) -> Tensor:
        return outputs

    def chances(self, outputs: Tensor, *, pooled: bool = False) -> Tensor:
        """Give each event's probability. If they are to be `pooled` over many frames, each may be rough."""
        return self.logits(outputs).sigmoid()

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return frame_nll(self.logits(outputs, targets), targets)

    def draw(self, outputs: Tensor, temperature: float, rng: np.random.Generator) -> Tensor:
        return independent_draw(self.logits(outputs), temperature, rng)

    def reading_back(self, drawn: Tensor) -> Inputs:
        return (drawn,)


class FrameNetwork(FrameModel):
    def __init__(
        self, cell: CellClass, width: int, hidden: int, settings: EventsSettings, *, further: int = 0
    ) -> None:
        super().__init__()
        self.recurrent = recurrent_layer(cell, width, hidden, settings, batch_first=True)
        self.dropout = nn.Dropout(settings.dropout)
        self.head = nn.Linear(hidden, width + further)
        # This leads from each event's last value straight to its logit, as dropout hides held events from the cell.
        self.shortcut = nn.Parameter(torch.zeros(width))

    @torch.no_grad()
    def start_from(self, persistence: Logits) -> None:
        """Begin with a baseline's odds, so that training need not find the base rates first."""
        without, after = torch.from_numpy(persistence)
        self.head.bias[: len(without)] = without
        self.shortcut.copy_(after - without)

    def steps(self, inputs: Inputs, state: Any = None, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        (previous,) = inputs
        output, state = self.recurrent(self.dropout(previous), state, lengths)
        outputs, direct = self.read_state(self.dropout(output)), self.shortcut * previous
        return outputs + nn.functional.pad(direct, (0, outputs.shape[-1] - direct.shape[-1])), state

    def read_state(self, output: Tensor) -> Tensor:
        outputs: Tensor = self.head(output)
        return outputs


class JointNetwork(FrameNetwork):
    """The frame is a chain, as in the RNN-NADE of Boulanger-Lewandowski et al. (2012).

    With a and c from the recurrent layer, event j has the logit aⱼ + Σ xᵢ Pᵢⱼ + vⱼ · relu(c + Σ xᵢ uᵢ), where the
    sums are over the frame's events i < j.
    """

    def __init__(self, cell: CellClass, width: int, hidden: int, settings: EventsSettings) -> None:
        super().__init__(cell, width, hidden, settings, further=JOINT_UNITS)
        self.pairs = nn.Parameter(torch.zeros(width, width))
        self.write = nn.Parameter(torch.empty(width, JOINT_UNITS).normal_(0, 0.1))
        self.read = nn.Parameter(torch.empty(width, JOINT_UNITS).normal_(0, 0.01))

    def logits(self, outputs: Tensor, frames: Tensor | None = None) -> Tensor:
        if frames is None:
            raise ValueError("A joint network needs the following frames too, as its second argument.")
        chunks = (each.flatten(0, -2).split(_FRAMES_AT_ONCE) for each in (outputs, frames))
        return torch.cat([self._given(*pair) for pair in zip(*chunks, strict=True)]).view_as(frames)

    def _given(self, outputs: Tensor, frames: Tensor) -> Tensor:
        # The sums change only at an event that is on, so each frame has few values of the hidden layer.
        own, context = outputs.split([frames.shape[1], JOINT_UNITS], 1)
        before = (frames.cumsum(1) - frames).long()
        frame, event = frames.nonzero(as_tuple=True)
        added = context.new_zeros(len(frames), int(frames.sum(1).max()) + 1, JOINT_UNITS)
        added = added.index_put((frame, before[frame, event] + 1), self.write.index_select(0, event))
        terms = (context[:, None] + added.cumsum(1)).relu() @ self.read.T
        logits: Tensor = own + frames @ self.pairs.triu(1) + terms.gather(1, before[:, None])[:, 0]
        return logits

    def chances(self, outputs: Tensor, *, pooled: bool = False) -> Tensor:
        """Average each event's probability over drawn frames. Every row gets the same draws, unless `pooled`."""
        width, rng = len(self.pairs), np.random.default_rng(0)
        noise = torch.from_numpy(rng.logistic(size=(len(outputs) if pooled else _DRAWS, width))).to(outputs)
        if pooled:
            return self._chain(outputs, noise).sigmoid()
        chunks = outputs[:, None].expand(-1, _DRAWS, -1).split(_FRAMES_AT_ONCE // _DRAWS * 4)
        return torch.cat([self._chain(chunk, noise).sigmoid().mean(1) for chunk in chunks])

    def draw(self, outputs: Tensor, temperature: float, rng: np.random.Generator) -> Tensor:
        noise = _noise((len(outputs), len(self.pairs)), temperature, rng)
        return (self._chain(outputs, noise) + noise > 0).float()

    def _chain(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """Give each event's logit in turn. The event is on if that and its noise are above 0."""
        logits, context = outputs[..., :-JOINT_UNITS].clone(), outputs[..., -JOINT_UNITS:].clone()
        for event, pairs in enumerate(self.pairs.triu(1)):
            logits[..., event] += context.relu() @ self.read[event]
            on = (logits[..., event] + noise[:, event] > 0).float()[..., None]
            logits.addcmul_(on, pairs)
            context.addcmul_(on, self.write[event])
        return logits


class FrameMixture(Mixture, FrameModel):
    def chances(self, outputs: Tensor, *, pooled: bool = False) -> Tensor:
        terms = [
            share.exp() * member.chances(own, pooled=pooled) for member, own, share in self.parted(outputs)
        ]
        return torch.stack(terms).sum(0)

    def draw(self, outputs: Tensor, temperature: float, rng: np.random.Generator) -> Tensor:
        """Draw a member for each frame, and let it draw the frame."""
        frames = torch.stack([member.draw(own, temperature, rng) for member, own, _ in self.parted(outputs)])
        return frames[
            pick(self.log_shares.expand(len(outputs), -1), temperature, rng), torch.arange(len(outputs))
        ]


def frame_nll(logits: Tensor, frames: Tensor) -> Tensor:
    """Give −log p(frame) in nats, which is the sum over events."""
    return nn.functional.binary_cross_entropy_with_logits(logits, frames, reduction="none").sum(-1)


def independent_draw(logits: Tensor, temperature: float, rng: np.random.Generator) -> Tensor:
    """Turn each event on with the probability σ(logit / temperature)."""
    return (logits + _noise(logits.shape, temperature, rng) > 0).float()


def _noise(shape: tuple[int, ...], temperature: float, rng: np.random.Generator) -> Tensor:
    noise = torch.from_numpy(temperature * rng.logistic(size=shape)).float()
    noise[:, -1] = -torch.inf  # The last column stands for unknown events.
    return noise
