"""The chosen model and the best cell are fitted again on all the data, once they have been judged."""

import copy
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from backthrough.memory import refusing_exhaustion
from backthrough.runs.models import ModelStore, refit_key
from backthrough.runs.results import FitKey
from backthrough.tasks import Arrays, Fit, Outcome, Refit
from backthrough.training.loop import train
from backthrough.training.repeatable import entropy, isolated, seed_torch


@dataclass(frozen=True)
class Refitter:
    """A process on this machine needs no more than this to refit any model of a run."""

    store: ModelStore
    refit: Refit[Any, Any, Any]
    device: str = "cpu"

    @property
    def cells(self) -> Mapping[str, Any]:
        return self.store.cells

    def fit(self, key: FitKey, threads: int) -> tuple[Fit, Arrays]:
        with isolated(threads), refusing_exhaustion("Fitting on all the data", "Try --no-refit."):
            return _refit(self.store, self.refit, key, self.device)


def refit_models(
    refitter: Refitter,
    names: Iterable[str | None],
    make: Callable[[list[FitKey]], Iterable[tuple[Fit, Arrays]]],
) -> tuple[list[FitKey], str]:
    """Write the refits that the folder lacks. Return those that can be used, and a sentence about them.

    `make` runs `refitter.fit` on some keys, in any order.
    """
    store, refit, folder = refitter.store, refitter.refit, refitter.store.folder
    chosen = [store.choose(name) for name in dict.fromkeys(names) if name]
    needs = {key: [*_members(store, key), key] for key in chosen}
    folder.write_preparation(refit.preparation, refitted=True)
    needed = dict.fromkeys(each for keys in needs.values() for each in keys)
    missing = [key for key in needed if not folder.has_fit(refit_key(key))]
    missing.sort(key=lambda key: key.seed is not None)  # A baseline starts anew, so it tends to take longest.
    # A blend waits for its members.
    for wave in (
        [key for key in missing if bool(_members(store, key)) is blends] for blends in (False, True)
    ):
        for fit, state in make(wave):
            folder.write_fit(fit, state)
    sound = [key for key in chosen if all(folder.read_fit(refit_key(each))[0].outcome for each in needs[key])]
    fixed = [key for key in sound if refit.preparation.has_nothing_to_fit(key.name)]
    done = [key.name for key in sound if key not in fixed]
    failed = " and ".join(key.name for key in chosen if key not in sound)
    sentences = []
    if done:
        sentences.append(
            f"For use on new data, {' and '.join(done)} {'were' if done[1:] else 'was'} then fitted again on "
            f"{refit.extent}."
        )
    sentences += [f"As {key.name} has nothing to fit, only its intervals were set anew." for key in fixed]
    if failed:
        sentences.append(f"The refit of {failed} diverged, so `predict` uses the model that was judged.")
    return [*dict.fromkeys(refit_key(each) for key in sound for each in needs[key])], " ".join(sentences)


def _members(store: ModelStore, key: FitKey) -> list[FitKey]:
    fit, _ = store.folder.read_fit(key)
    return store.members(fit) if fit.kind == "blend" else []


def _refit(store: ModelStore, refit: Refit[Any, Any, Any], key: FitKey, device: str) -> tuple[Fit, Arrays]:
    (judged, _), model = store.folder.read_fit(key), store.load(key.name, key.seed, refit=False)
    assert judged.outcome is not None
    started, fold, history, network = time.perf_counter(), refit_key(key).fold, judged.history, model.network
    if network is not None:
        seed_torch(key.seed, fold)
        settings = store.settings_of(judged)
        epochs, cell = min(judged.history.best_epoch or 1, settings.epochs), store.cell(key.name)
        problem, network = refit.training_of(copy.deepcopy(network), cell, settings, epochs)
        history = train(problem, network.to(device), np.random.default_rng(entropy(key.seed, fold)))

    members, outcome = _members(store, key), None
    done = replace(store, refits=[*map(refit_key, members)])
    if not history.diverged and all(store.folder.read_fit(each)[0].outcome for each in done.refits):
        new = replace(
            model, network=network, members=tuple(done.load(each.name, each.seed) for each in members)
        )
        with torch.no_grad():
            fitted = refit.fitted(model, new)
        outcome = Outcome(validation=judged.outcome.validation, fitted=fitted, members=judged.outcome.members)
    state = (
        {} if network is None else {name: value.cpu().numpy() for name, value in network.state_dict().items()}
    )
    seconds = time.perf_counter() - started
    return replace(judged, fold=fold, outcome=outcome, seconds=seconds, history=history, flow=None), state
