"""One fit from start to finish. It gives the same numbers in whichever process it runs."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from backthrough.compare.sizes import SMALLER, blamed_on
from backthrough.compare.trial import Attempt, Trial
from backthrough.flow import FlowWatch
from backthrough.memory import refusing_exhaustion
from backthrough.runs import FitKey
from backthrough.runs.models import ModelStore
from backthrough.runs.search import TrialRecord, Values
from backthrough.tasks import AnyFold, AnyTask, Arrays, Fit, Outcome
from backthrough.training.history import Epoch
from backthrough.training.loop import train
from backthrough.training.repeatable import entropy, isolated, seed_torch

BLEND = "blend"


@dataclass
class Fitter:
    """All that a process needs to make any fit of a comparison."""

    task: AnyTask
    cells: dict[str, Any]
    device: str
    hidden: dict[str, int] = field(default_factory=dict)
    tuned: dict[tuple[str, int], Values] = field(default_factory=dict)
    """A search chose these settings, by cell and fold."""
    groundwork_seconds: float = 0.0
    _latest: tuple[int, AnyFold] | None = None
    _rehearsed: set[tuple[str, int | None]] = field(default_factory=set)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest": None, "_rehearsed": set()}

    @property
    def last_fold(self) -> int:
        return self.task.folds - 1

    def plan(self) -> list[FitKey]:
        """Every fit, fold by fold. A blend follows the fits that it is made of."""
        settings = self.task.settings
        keys = []
        seeds = range(settings.seed, settings.seed + settings.seeds)
        for fold in range(self.task.folds):
            keys += [FitKey(name, fold, None) for name in self.task.baselines]
            for seed in seeds:
                keys += [FitKey(name, fold, seed) for name in self.cells]
                blend = FitKey(BLEND, fold, None if self.task.blends_seeds else seed)
                complete = seed == seeds[-1] or not self.task.blends_seeds
                if self.task.blends and complete:
                    keys.append(blend)
        return keys

    def members(self, blend: FitKey, plan: Sequence[FitKey]) -> list[FitKey]:
        """List the fits that a blend may draw on: cells first, and then the baselines."""
        fits = [key for key in plan if key.fold == blend.fold]
        cells = [key for key in fits if key.name in self.cells and blend.seed in (key.seed, None)]
        return cells + [key for key in fits if key.name in self.task.baselines]

    def fold(self, index: int) -> AnyFold:
        """Fits come in the order of their folds, so one fold at a time is kept."""
        if self._latest is None or self._latest[0] != index:
            self._latest = None
            self._latest = index, self.task.fold(index)
        return self._latest[1]

    def fit(
        self,
        key: FitKey,
        threads: int,
        on_batch: Callable[[float], None] = lambda progress: None,
        on_epoch: Callable[[Epoch], None] = lambda epoch: None,
    ) -> tuple[Fit, Arrays]:
        """Fit a cell or a baseline. The weights come back too if `predict` will need them."""
        if key.name in self.cells:
            return self.run(self.trial(key, threads), threads, on_batch, on_epoch)
        with self._repeatable(key, threads) as fold:
            started = time.perf_counter()
            outcome = self._filed(fold.baseline(key.name), key)
            seconds = time.perf_counter() - started
        if key.name == self.task.groundwork_for:
            seconds += self.groundwork_seconds / self.task.folds
        if key.fold != self.last_fold:
            outcome = replace(outcome, fitted={})
        return Fit(**key._asdict(), kind="baseline", outcome=outcome, seconds=seconds), {}

    def trial(self, key: FitKey, threads: int) -> Trial:
        """Give a cell its fold's settings and its own size, and then whatever a search chose for it."""
        own: dict[str, Any] = {"hidden": self.hidden[key.name], **self.tuned.get((key.name, key.fold), {})}
        with self._repeatable(key, threads) as fold:
            return Trial(key, replace(fold.settings, weights=None, **own))

    def attempt(self, attempt: Attempt, threads: int) -> TrialRecord:
        """Train and validate one setting of a search."""
        trial = replace(self.trial(attempt.key, threads).candidate(**attempt.values), share=attempt.share)
        fit, _ = self.run(trial, threads)
        epochs = fit.history.epochs
        score = fit.outcome.validation[self.task.metrics[0].key] if fit.outcome else math.nan
        sound = math.isfinite(score)
        return TrialRecord(
            cell=fit.name,
            fold=fit.fold,
            round=attempt.round,
            number=attempt.number,
            values=attempt.values,
            score=float(score) if sound else None,
            loss=min(epoch.validation_loss for epoch in epochs) if sound else None,
            updates=epochs[-1].updates if epochs else 0,
            seconds=fit.seconds,
        )

    def run(
        self,
        trial: Trial,
        threads: int,
        on_batch: Callable[[float], None] = lambda progress: None,
        on_epoch: Callable[[Epoch], None] = lambda epoch: None,
    ) -> tuple[Fit, Arrays]:
        """Train a cell and validate it, and test it if the trial asks for that."""
        self.rehearse(trial, threads)
        with self._repeatable(trial.key, threads) as fold:
            return self._train(trial, fold.with_settings(trial.settings), on_batch, on_epoch)

    def blend(self, key: FitKey, threads: int, members: Sequence[Fit], store: ModelStore) -> Fit:
        """Combine those members that did not diverge."""
        members = [fit for fit in members if fit.outcome]
        outcome = None
        if sum(fit.name not in self.task.trivial for fit in members) > 1:
            with self._repeatable(key, threads) as fold, torch.no_grad():
                outcome = self._filed(fold.blend(members, lambda fit: store.load(fit.name, fit.seed)), key)
            outcome = replace(outcome, members=outcome.members or tuple((f.name, f.seed) for f in members))
            members = [fit for fit in members if (fit.name, fit.seed) in outcome.members]
        return Fit(
            **key._asdict(),
            kind="blend",
            outcome=outcome,
            seconds=sum(fit.seconds for fit in members),
            weights=sum(fit.weights or 0 for fit in members),
        )

    def rehearse(self, trial: Trial, threads: int) -> None:
        """Take one gradient with a spare model, once in each process.

        Kernels are then compiled off the clock, and a fault in a user's cell shows before any training.
        """
        name = trial.key.name
        if (name, trial.settings.hidden) not in self._rehearsed:
            with self._repeatable(trial.key, threads) as fold, blamed_on(name, trial.settings):
                fold = fold.with_settings(trial.settings)
                batch = fold.batches(np.random.default_rng(0))[0]
                next(fold.losses(self._new_model(name, fold), batch)).backward()
            self._rehearsed.add((name, trial.settings.hidden))

    def _new_model(self, name: str, fold: AnyFold) -> nn.Module:
        model: nn.Module = fold.new_model(self.cells[name], fold.settings.hidden)
        return model.to(self.device)

    def _train(
        self,
        trial: Trial,
        fold: AnyFold,
        on_batch: Callable[[float], None],
        on_epoch: Callable[[Epoch], None],
    ) -> tuple[Fit, Arrays]:
        key = trial.key
        model = self._new_model(key.name, fold)
        probe = fold.probe() if trial.tested and (key.fold, key.seed) == (0, trial.settings.seed) else None
        watch = FlowWatch(model, probe) if probe else None

        def after_epoch(epoch: Epoch) -> None:
            if watch:
                watch.after_epoch()
            on_epoch(epoch)

        rng = np.random.default_rng(entropy(key.seed, key.fold))
        history = train(fold, model, rng, share=trial.share, on_batch=on_batch, on_epoch=after_epoch)
        outcome = None
        if not history.diverged:
            with torch.no_grad():
                outcome = self._filed(fold.evaluate(model, tested=trial.tested), key)
            if outcome.score and not math.isfinite(outcome.score.value):
                outcome, history = None, replace(history, diverged="the test score was not finite")
        fit = Fit(
            **key._asdict(),
            kind="cell",
            outcome=outcome,
            seconds=history.epochs[-1].seconds if history.epochs else 0.0,
            hidden=trial.settings.hidden,
            settings=trial.values(),
            weights=fold.preparation.count_weights(model),
            history=history,
            flow=watch.finish() if watch and outcome else None,
        )
        keep = outcome and trial.tested and key.fold == self.last_fold
        return fit, {name: value.cpu().numpy() for name, value in model.state_dict().items() if keep}

    def _filed(self, outcome: Outcome, key: FitKey) -> Outcome:
        return replace(outcome, score=outcome.score and replace(outcome.score, fold=key.fold))

    @contextmanager
    def _repeatable(self, key: FitKey, threads: int) -> Iterator[AnyFold]:
        """Fix the seed and the thread count, and give the caller's back afterwards."""
        with isolated(threads), refusing_exhaustion(f"Fitting {key.name}", SMALLER):
            fold = self.fold(key.fold)
            seed_torch(key.seed, key.fold)
            yield fold
