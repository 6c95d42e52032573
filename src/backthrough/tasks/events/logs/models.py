"""A model of a log gives a softmax over the next event, any other event and the end of the case."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from backthrough.settings.events import EventsSettings
from backthrough.tasks import Arrays, CellClass
from backthrough.tasks.events.logs.traces import MARKER, OTHER
from backthrough.tasks.events.predictor import Mixture, Predictor, pick
from backthrough.tasks.events.steps import Inputs
from backthrough.tasks.events.transitions import Transitions
from backthrough.tasks.shared.arrays import Floats, Indices
from backthrough.tasks.shared.layers import recurrent_layer

RIVALS = 1024  # With more codes than this, training sums the softmax over a sample of about this many.


class LogModel(Predictor):
    """The inputs are codes and gaps, each (B, T)."""

    log_rates: Tensor
    """Each code has the logarithm of its share of the training steps."""

    def forward(self, codes: Tensor, gaps: Tensor) -> Tensor:
        """Give the logits of what follows the last step."""
        return self.logits(self.steps((codes, gaps))[0][:, -1])

    def logits(self, outputs: Tensor) -> Tensor:
        raise NotImplementedError

    def chances(self, outputs: Tensor) -> Tensor:
        return self.logits(outputs).softmax(1)

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.logits(outputs), targets, reduction="none")

    def likeliest(self, outputs: Tensor, count: int, asked: Tensor) -> tuple[Tensor, Tensor]:
        """Give the `count` likeliest codes that name something, and the log-probabilities of those and the `asked`."""
        log_chances = self.logits(outputs).log_softmax(1)
        own = log_chances.gather(1, asked)
        log_chances[:, OTHER] = -torch.inf
        best = log_chances.topk(min(count, log_chances.shape[1] - 1))
        return best.indices, torch.cat([best.values, own], 1)

    def draw(self, outputs: Tensor, temperature: float, rng: np.random.Generator) -> Tensor:
        logits = self.logits(outputs)
        logits[:, OTHER] = -torch.inf
        return pick(logits, temperature, rng)

    def reading_back(self, drawn: Tensor) -> Inputs:
        return drawn, torch.full(drawn.shape, torch.nan)

    def ends(self, drawn: Tensor) -> Tensor:
        return drawn == len(self.log_rates) + MARKER

    def made_up(self, cases: int, events: int, gap_scale: tuple[float, float] | None) -> Inputs:
        """Make random inputs, to check an export. Common events come often, and so reach a table's longer contexts."""
        rng, rates = np.random.default_rng(0), self.log_rates[:MARKER].double().softmax(0).numpy()
        codes = rng.choice(len(rates), (cases, events + 1), p=0.8 * rates + 0.2 / len(rates))
        gaps = (gap_scale or [1])[0] * rng.lognormal(3, 3, codes.shape)
        gaps[rng.random(codes.shape) < 0.2] = np.nan
        codes[:, 0], gaps[:, :2] = len(rates), np.nan
        return torch.from_numpy(codes), torch.from_numpy(gaps).float()


class LogNetwork(LogModel):
    """One table of embeddings serves the input and the output: logit = output · embedding + log rate."""

    def __init__(
        self,
        cell: CellClass,
        width: int,
        hidden: int,
        settings: EventsSettings,
        gap_scale: tuple[float, float] | None,
    ) -> None:
        super().__init__()
        assert settings.embedding is not None
        self.gap_scale = gap_scale
        self.embedding = nn.Embedding(width, settings.embedding, sparse=True)
        nn.init.normal_(self.embedding.weight, std=0.1)
        inputs = settings.embedding + 2 * (gap_scale is not None)
        self.recurrent = recurrent_layer(cell, inputs, hidden, settings, batch_first=True)
        self.dropout = nn.Dropout(settings.dropout)
        self.head = nn.Linear(hidden, settings.embedding)
        self.register_buffer("log_rates", torch.zeros(width))

    def steps(self, inputs: Inputs, state: Any = None, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        codes, gaps = inputs
        x = self.dropout(self.embedding(codes))
        if self.gap_scale is not None:
            x = torch.cat([x, self.times(gaps).to(x.dtype)], -1)
        output, state = self.recurrent(x, state, lengths)
        return self.head(self.dropout(output)), state

    def times(self, gaps: Tensor) -> Tensor:
        """Give each gap's size and a one, or two zeros where it is unknown."""
        assert self.gap_scale is not None
        unit, spread = self.gap_scale
        time = torch.stack([(gaps / unit).log1p() / spread, torch.ones_like(gaps)], -1)
        return torch.where(gaps.isfinite()[..., None], time, 0)

    def logits(self, outputs: Tensor) -> Tensor:
        return torch.addmm(self.log_rates, outputs, self.embedding.weight.T)

    def nll(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """In training, estimate the softmax's sum from the target and a sample of its rivals.

        A rival that is drawn with the probability π counts 1/π times, so the sum has no bias. The cost of an
        update then does not grow with the number of events.
        """
        if not self.training:
            return super().nll(outputs, targets)
        drawn = torch.ones_like(self.log_rates)
        if len(drawn) > RIVALS:
            drawn = (RIVALS * (self.log_rates / 2).softmax(0)).clamp(max=1)
        rivals = (torch.rand_like(drawn) < drawn).nonzero()[:, 0]
        others = torch.addmm((self.log_rates - drawn.log())[rivals], outputs, self.embedding(rivals).T)
        others = others.masked_fill(rivals == targets[:, None], -torch.inf)
        own = (outputs * self.embedding(targets)).sum(1) + self.log_rates[targets]
        return -torch.cat([own[:, None], others], 1).log_softmax(1)[:, 0]


class LogTable(LogModel):
    """This is `transitions`, or with no counts `frequency`. Its outputs are the last two codes."""

    def __init__(self, fitted: Arrays) -> None:
        super().__init__()
        self.log_rates = nn.Parameter(torch.tensor(fitted["log_rates"]).float(), requires_grad=False)
        width = len(self.log_rates)
        self.table = Transitions.restore(fitted, width) if "smoothing" in fitted else Transitions(width)
        self._candidates: dict[int, tuple[Indices, list[Any]]] = {}

    def steps(self, inputs: Inputs, state: Any = None, lengths: Tensor | None = None) -> tuple[Tensor, Any]:
        codes = inputs[0]
        earlier = torch.full_like(codes[:, :1], len(self.log_rates) + MARKER) if state is None else state
        return torch.stack([torch.cat([earlier, codes[:, :-1]], 1), codes], -1), codes[:, -1:]

    def logits(self, outputs: Tensor) -> Tensor:
        return self.chances(outputs).log_()

    def chances(self, outputs: Tensor) -> Tensor:
        rates = self.log_rates.exp().expand(len(outputs), -1)
        return torch.from_numpy(self.table.spread(outputs.numpy(), rates.numpy()))

    def likeliest(self, outputs: Tensor, count: int, asked: Tensor) -> tuple[Tensor, Tensor]:
        """Among many events, only those that followed a context can pass the commonest."""
        if len(self.log_rates) <= max(RIVALS, count + 1):
            return super().likeliest(outputs, count, asked)
        contexts, base = outputs.numpy(), self.log_rates.double().numpy()
        if count not in self._candidates:
            named = np.delete(np.arange(len(base)), OTHER)
            self._candidates[count] = (
                named[np.argsort(-base[named])[:count]],
                self.table.shortlists(base, count),
            )
        best = self.table.likeliest(contexts, base, *self._candidates[count])
        codes = np.hstack([best, asked.numpy()])
        found = self.table.log_chance(contexts.repeat(codes.shape[1], 0), codes.ravel(), base[codes.ravel()])
        return torch.from_numpy(best), torch.from_numpy(found).float().view(codes.shape)


class LogMixture(Mixture, LogModel):
    def __init__(self, members: Sequence[LogModel], shares: Floats) -> None:
        super().__init__(members, shares)
        self.log_rates = members[0].log_rates.detach()

    def logits(self, outputs: Tensor) -> Tensor:
        total = torch.full((len(outputs), len(self.log_rates)), torch.finfo().tiny)
        for member, own, share in self.parted(outputs):
            total.add_(member.chances(own), alpha=float(share.exp()))
        return total.log_()
