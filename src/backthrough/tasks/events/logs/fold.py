"""The cases of a log are trained on and scored here."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from backthrough.errors import InputError
from backthrough.figures import Figure
from backthrough.flow import Probe
from backthrough.settings.events import EventsSettings
from backthrough.stats import Metric
from backthrough.tasks import Arrays, Results
from backthrough.tasks.events.corpus import Corpus, Learned
from backthrough.tasks.events.fold import PROBE_CASES, PROBE_STEPS, Batch, EventsFold
from backthrough.tasks.events.logs.charts import guesses_by_event
from backthrough.tasks.events.logs.models import RIVALS, LogModel, LogNetwork
from backthrough.tasks.events.logs.preparation import LogPreparation
from backthrough.tasks.events.logs.traces import OTHER, Traces, gap_scale
from backthrough.tasks.events.predictor import Predictor, replay
from backthrough.tasks.events.steps import Inputs, Steps
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.batches import shuffled
from backthrough.tasks.shared.optimisers import with_embeddings
from backthrough.tasks.shared.target_charts import handed_over
from backthrough.training.optimisers import Optimiser

MOST_EVENTS = 500_000
MANY_EVENTS = 100
UNTIMED = 0.2  # In each epoch this share of the cases loses its times from some step on, as sampled events have none.


@dataclass
class LogFold(EventsFold):
    preparation: LogPreparation
    train: Traces
    validation: Traces
    test: Traces

    @classmethod
    def of(cls, parts: Sequence[Corpus], settings: EventsSettings) -> Self:
        train, events = parts[0], parts[0].used
        _check(train, len(events))
        settings = replace(
            settings,
            epochs=settings.epochs or 10,
            patience=settings.patience or 15,
            batch_size=settings.batch_size or 2 ** int(np.clip(np.log2(len(train.lengths) / 64), 3, 8)),
            embedding=settings.embedding or 64,
            top=settings.top or (3 if len(events) < MANY_EVENTS else 20),
        )
        learned = Learned(events, is_log=True, columns=train.columns, gap_scale=gap_scale(train))
        preparation = LogPreparation(settings, learned)
        return cls(settings, preparation, *map(preparation.encode, parts))

    @property
    def metrics(self) -> Sequence[Metric]:
        return (
            Metric("nll", "NLL", "nats a step"),
            Metric("accuracy", "accuracy", higher_is_better=True),
            Metric("top_accuracy", f"top-{self.settings.top} accuracy", higher_is_better=True),
        )

    def start(self, model: Predictor) -> None:
        assert isinstance(model, LogNetwork)
        model.log_rates.copy_(torch.from_numpy(self.train.log_rates))

    def optimisers(self, model: Predictor) -> list[Optimiser]:
        assert isinstance(model, LogNetwork)
        return with_embeddings(model, model.embedding, self.settings)

    def batches(self, rng: np.random.Generator) -> Sequence[Batch]:
        """Lengths are mixed, as a batch of one length would teach that every case ends there.

        Each case's changes are the row from which its times are hidden, and whether its unique events are.
        """
        assert self.settings.batch_size is not None
        train, count = self.train, len(self.train.lengths)
        timed = np.where(rng.random(count) < UNTIMED, rng.integers(train.lengths), train.lengths)
        changes = np.column_stack([train.starts + timed, rng.integers(2, size=count)])
        return [
            Batch(members, changes[members]) for members in shuffled(count, self.settings.batch_size, rng)
        ]

    def examples(self, changes: Indices | None, read: Tensor, wanted: Tensor) -> tuple[Inputs, Tensor]:
        (codes, gaps), targets = self.train.inputs(read), self.train.targets(wanted)
        if changes is not None:
            untimed_from, hides = torch.from_numpy(changes).split(1, 1)
            gaps[read >= untimed_from] = torch.nan
            # Events that came just once stand in for new ones, which the network would otherwise never meet.
            for each in (codes, targets):
                each[(torch.from_numpy(self.train.counts)[each] == 1) & (hides > 0)] = (
                    self.train.width + OTHER
                )
        return (codes, gaps), targets

    def scores(self, model: Predictor, steps: Steps) -> tuple[Sequence[float], Arrays]:
        assert isinstance(model, LogModel) and self.settings.top is not None
        nll, guessed, first, among = torch.empty(steps.size), torch.empty(steps.size, dtype=torch.int64), 0, 0
        for rows, outputs in replay(model, steps):
            happened = steps.targets(rows)[:, None]
            best, logs = (
                each.cpu()
                for each in model.likeliest(outputs, self.settings.top, happened.to(outputs.device))
            )
            nll[rows], guessed[rows], hits = -logs[:, -1], best[:, 0], best == happened
            first, among = first + int(hits[:, 0].sum()), among + int(hits.sum())
        return [first / steps.size, among / steps.size], {
            "nll": nll.numpy(),
            "guessed": guessed.int().numpy(),
        }

    def probe(self) -> Probe | None:
        """Take the beginnings of the longer validation cases, each with the step that follows."""
        cases = self.validation
        span = min(PROBE_STEPS, int(np.quantile(cases.lengths, 0.9, method="lower")))
        if span < 2:
            return None
        candidates = np.flatnonzero(cases.lengths >= span)
        count = min(len(candidates), PROBE_CASES)
        members = candidates[np.linspace(0, len(candidates) - 1, count).astype(np.intp)]
        read, wanted = cases.stretch(members, np.arange(span))
        inputs, targets = cases.inputs(read), cases.targets(wanted[:, -1])
        timed = self.preparation.learned.gap_scale is not None
        return Probe(
            inputs=inputs,
            loss=lambda logits: nn.functional.cross_entropy(logits, targets.to(logits.device)),
            input_names=["event"] * (self.settings.embedding or 0) + ["time since the last"] * 2
            if timed
            else (),
        )

    def methods(self) -> str:
        timed = (
            " The layer also read the logarithm of the time since the event before, which was hidden in part of "
            f"{UNTIMED:.0%} of the training cases."
        )
        sampled = f" In training the softmax was estimated from about {RIVALS:,} sampled events; every score used all."
        return (
            "Each event, the first included, and the end of each case that was not still open were "
            "predicted from the events before, by "
            f"embeddings of {self.settings.embedding} numbers, a recurrent layer and a softmax over the same "
            f"embeddings.{timed * (self.preparation.learned.gap_scale is not None)}"
            f"{sampled * (self.train.width > RIVALS)}"
        )

    def figures(self, results: Results[Predictor]) -> list[Figure]:
        (fit,) = handed_over(results)
        assert fit.outcome is not None
        return guesses_by_event(
            self.test.codes[:-1], fit.outcome.arrays["guessed"], self.preparation.names, fit.name
        )


def _check(train: Corpus, events: int) -> None:
    """Refuse a log that cannot be learned from, which a wrong column usually causes."""
    if train.lengths.max() < 2:
        raise InputError(
            "Every training case has just one event. Check that --id names the case, and not the row."
        )
    if events > MOST_EVENTS:
        raise InputError(
            f"The training part has {events:,} distinct events, and the limit is {MOST_EVENTS:,}. Merge the rare ones."
        )
    if events >= MANY_EVENTS and events > 0.9 * train.size:
        raise InputError(
            f"The {train.size:,} training events have {events:,} different names, so hardly any comes twice. "
            "Check that they are kinds of event, and not times or IDs."
        )
