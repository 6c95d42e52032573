"""The baselines for frames count what happened in the training part."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from scipy.special import expit, logit
from torch import Tensor, nn

from backthrough.tasks import Arrays, Baseline, Shapes
from backthrough.tasks.events import transitions
from backthrough.tasks.events.frames.models import FrameModel, frame_nll, independent_draw
from backthrough.tasks.events.frames.rolls import Rolls
from backthrough.tasks.events.predictor import pick
from backthrough.tasks.events.steps import Inputs
from backthrough.tasks.events.transitions import Transitions, contexts_of
from backthrough.tasks.shared.arrays import Floats, Indices, Logits

_VALUES_TO_CHOOSE_ON = 2**19
_CERTAINTY = 1e-12


class Job(NamedTuple):
    width: int
    joint: bool


class Lookup(FrameModel):
    """Each event has a logit after a frame without it (row 0), and after one with it (row 1)."""

    def __init__(self, logits: Logits) -> None:
        super().__init__()
        self.odds = nn.Parameter(torch.tensor(logits), requires_grad=False)

    def steps(self, inputs: Inputs, state: Any = None, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        return torch.where(inputs[0] > 0, self.odds[1], self.odds[0]), None


class _Symbols:
    """Each distinct training frame is a symbol, and one more stands for all other frames."""

    def __init__(self, frames: Any) -> None:
        self.members = sparse.vstack([frames, sparse.csr_array((1, frames.shape[1]))], "csr")
        self.count: int = self.members.shape[0]
        self._known = pd.Index(_signatures(frames))

    def of(self, frames: Any) -> Indices:
        return np.asarray(self._known.get_indexer(pd.Index(_signatures(frames))) % self.count, np.intp)


class FrameTable(Lookup):
    """`transitions` rests on `persistence`. Its outputs are that one's logits, and then the context."""

    def __init__(self, fitted: Arrays) -> None:
        super().__init__(fitted["logits"])
        bounds, events = fitted["frame_bounds"], fitted["frame_events"]
        frames = sparse.csr_array(
            (np.ones(len(events)), events, bounds), (len(bounds) - 1, self.odds.shape[1])
        )
        frames.check_format()
        self.symbols = _Symbols(frames)
        self.table = Transitions.restore(fitted, self.symbols.count)
        self.by_event = self.table.through(self.symbols.members)

    def steps(self, inputs: Inputs, state: Any = None, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        (previous,) = inputs
        last = self._symbols(previous)
        earlier = self._symbols(torch.zeros_like(previous[:, :1])) if state is None else state
        context = torch.stack([torch.cat([earlier, last[:, :-1]], 1), last], -1)
        return torch.cat([super().steps(inputs)[0].double(), context], -1), last[:, -1:]

    def logits(self, outputs: Tensor, frames: Tensor | None = None) -> Tensor:
        return torch.from_numpy(_logits(self.by_event, *self._parted(outputs))).float()

    def _symbols(self, frames: Tensor) -> Tensor:
        return torch.from_numpy(self.symbols.of(frames.flatten(0, -2).numpy())).view(frames.shape[:-1])

    def _parted(self, outputs: Tensor) -> tuple[Indices, Floats]:
        return outputs[:, -2:].long().numpy(), outputs[:, :-2].numpy()


class JointTable(FrameTable):
    """The table names whole frames. Only what it leaves over goes to independent events."""

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        contexts, base = self._parted(outputs)
        log_base = -frame_nll(torch.from_numpy(base), targets.double()).numpy()
        return -torch.from_numpy(
            self.table.log_chance(contexts, self.symbols.of(targets.numpy()), log_base)
        ).float()

    def draw(self, outputs: Tensor, temperature: float, rng: np.random.Generator) -> Tensor:
        contexts, base = self._parted(outputs)
        frames, other = independent_draw(torch.from_numpy(base), temperature, rng), self.symbols.count - 1
        rest = np.zeros((1, self.symbols.count))
        rest[0, other] = 1
        for frame, context in zip(frames, contexts, strict=True):
            chances = torch.from_numpy(self.table.spread(context[None], rest)[0])
            if (symbol := int(pick(chances.log(), temperature, rng))) != other:
                frame.copy_(torch.from_numpy(self.symbols.members[[symbol]].toarray()[0]))
        return frames


def count_logits(train: Rolls, *, by_last: bool = True) -> Logits:
    """Give the logits of a `Lookup`, from counts with Jeffreys' half added to each."""
    frames = train.matrix[: train.size].astype(np.float64)
    previous = train.matrix[train.earlier(1)].astype(np.float64)
    on, held, after_on = frames.sum(0), (frames * previous).sum(0), previous.sum(0)
    overall = (on + 0.5) / (train.size + 1)
    if not by_last:
        chance = np.stack([overall, overall])
    else:
        chance = np.stack([(on - held + 0.5) / (train.size - after_on + 1), (held + 0.5) / (after_on + 1)])
    logits: Logits = np.log(chance / (1 - chance)).astype(np.float32)
    return logits


def _fit_transitions(job: Job, train: Rolls, validation: Rolls) -> Arrays:
    """Count the training frames, and smooth for the score that the run uses."""
    logits = count_logits(train)
    frames = train.matrix[np.sort(np.unique(_signatures(train.matrix), return_index=True)[1])]
    symbols = _Symbols(frames)
    seen, held = symbols.of(train.matrix), symbols.of(validation.matrix)

    count = min(validation.size, max(256, _VALUES_TO_CHOOSE_ON // train.width))
    rows = np.linspace(0, validation.size - 1, count).astype(np.intp)
    contexts = contexts_of(validation, held)[rows]
    targets = validation.targets(torch.from_numpy(rows)).double()
    base = Lookup(logits).steps(validation.inputs(torch.from_numpy(validation.earlier(1)[rows])))[0].double()
    log_base = -frame_nll(base, targets).numpy()

    def loss(table: Transitions) -> float:
        if job.joint:
            return -float(table.log_chance(contexts, held[rows], log_base).mean())
        guess = _logits(table.through(symbols.members), contexts, base.numpy())
        return frame_nll(torch.from_numpy(guess), targets).mean().item()

    fitted = transitions.fit(
        contexts_of(train, seen), seen[:-1], symbols.count, loss, shortest=0 if job.joint else 1
    )
    return fitted | {"logits": logits, "frame_bounds": frames.indptr, "frame_events": frames.indices}


def _logits(by_event: Transitions, contexts: Indices, base: Floats) -> Floats:
    return np.asarray(logit(by_event.spread(contexts, expit(base)).clip(_CERTAINTY, 1 - _CERTAINTY)))


def _signatures(frames: Any) -> Indices:
    """Sum a random 64-bit number for each event that is on. Two different frames all but never agree."""
    numbers = np.random.default_rng(0).integers(-(2**63), 2**63, frames.shape[1])
    return np.asarray(frames.astype(np.int64) @ numbers)


def _lookup(name: str, phrase: str, *, by_last: bool) -> Baseline[Job, Rolls, FrameModel]:
    return Baseline(
        name=name,
        phrase=phrase,
        fit=lambda job, train, held: {"logits": count_logits(train, by_last=by_last)},
        predictor=lambda job, fitted: Lookup(fitted["logits"]),
        shapes=lambda job: {"logits": (2, job.width)},
        trivial=True,
    )


_FRAMES: Shapes = {"frame_bounds": (None,), "frame_events": (None,)}
BASELINES: list[Baseline[Job, Rolls, FrameModel]] = [
    _lookup("frequency", "each event's frequency", by_last=False),
    _lookup("persistence", "its frequency given whether it was on in the frame before", by_last=True),
    Baseline(
        name="transitions",
        phrase="a table of what followed the last one or two frames, smoothed on validation data",
        fit=_fit_transitions,
        predictor=lambda job, fitted: (JointTable if job.joint else FrameTable)(fitted),
        shapes=lambda job: {"logits": (2, job.width), **_FRAMES, **transitions.SHAPES},
    ),
]
