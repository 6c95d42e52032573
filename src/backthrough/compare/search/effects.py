"""The scores of a search show what a budget buys, and which settings mattered. Lower is better throughout."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from backthrough.compare.search.halving import Round
from backthrough.runs.search import TrialRecord
from backthrough.stats import Metric
from backthrough.stats.paired import holm
from backthrough.stats.scores import Floats

_FEWEST_SPARE = 3  # The model of the effects must leave so many degrees of freedom.


class Effect(NamedTuple):
    share: float  # The setting explains this much of the spread of the ranks, beyond what chance would.
    p: float  # This is after Holm's correction over the settings.


def round_losses(records: Sequence[TrialRecord], index: int, count: int, metric: Metric) -> Floats:
    """Give each setting's loss in a round, with NaN for one that was not there or diverged."""
    losses = np.full(count, np.nan)
    for record in records:
        if record.round == index and record.score is not None:
            losses[record.number] = metric.loss(record.score)
    return losses


def full_length_losses(records: Sequence[TrialRecord], rounds: Sequence[Round], metric: Metric) -> Floats:
    """Estimate every setting's loss after a whole training, which only the finalists had.

    One that was stopped gains what the median survivor of its round went on to gain, but cannot pass the
    winner. One that diverged counts as the worst of the others.
    """
    count = rounds[0].size
    losses = round_losses(records, len(rounds) - 1, count, metric)
    if np.isnan(losses).all():
        return losses
    best = np.nanmin(losses)
    diverged = [record.number for record in records if record.score is None]
    for index in reversed(range(len(rounds) - 1)):
        short = round_losses(records, index, count, metric)
        gains = losses - short
        if not np.isnan(gains).all():
            short[diverged] = np.nan
            losses = np.where(np.isnan(losses), np.maximum(short + np.nanmedian(gains), best), losses)
    return np.where(np.isnan(losses), np.nanmax(losses), losses)


def expected_best(losses: Floats) -> Floats:
    """Give the mean of the least of n losses drawn without replacement, for n from 1 to all N of them.

    The i-th least, counted from 1, is the least of the draw with the chance C(N − i, n − 1) / C(N, n).
    """
    count = len(losses)
    drawn, place = np.ogrid[1 : count + 1, 1 : count + 1]
    chances = special.comb(count - place, drawn - 1) / special.comb(count, drawn)
    return np.asarray(chances @ np.sort(losses))


def effects(settings: Sequence[Mapping[str, Any]], losses: Floats) -> dict[str, Effect] | None:
    """Test each setting by leaving it out of an additive model of the ranks, if there are enough trials.

    `losses` is (folds, settings), with NaN for divergence. Ranks keep one wrecked trial from deciding it all.
    """
    ranks = pd.DataFrame(losses).rank(axis=1, na_option="bottom").mean().to_numpy()
    terms = {name: _columns(name, [each[name] for each in settings]) for name in settings[0]}

    def fit(without: str | None) -> tuple[float, int]:
        design = np.column_stack([np.ones(len(ranks)), *(terms[name] for name in terms if name != without)])
        weights, _, rank, _ = np.linalg.lstsq(design, ranks)
        return float(((ranks - design @ weights) ** 2).sum()), int(rank)

    (residual, rank), total = fit(None), float(ranks.var() * len(ranks))
    if (spare := len(ranks) - rank) < _FEWEST_SPARE:
        return None
    noise = max(residual / spare, 1e-9)
    shares, p_values = [], []
    for name in terms:
        reduced, reduced_rank = fit(name)
        gain, freedom = max(reduced - residual, 0), rank - reduced_rank
        shares.append(max(gain - freedom * noise, 0) / total if total else 0.0)
        p_values.append(special.fdtrc(freedom, spare, gain / freedom / noise) if freedom else math.nan)
    return dict(zip(terms, map(Effect, shares, map(float, holm(p_values))), strict=True))


def _columns(name: str, values: Sequence[Any]) -> Floats:
    """Give a parabola for the learning rate, as it has a best value, and a line for another number."""
    if name == "init":
        return pd.get_dummies(pd.Series(values)).to_numpy(np.float64)
    numbers = np.array(values, np.float64)
    if name != "dropout":
        numbers = np.log(numbers.clip(min=1e-4))
    return np.column_stack([numbers, numbers**2] if name == "learning_rate" else [numbers])
