"""Rows of another window take the place of a validation window's own, before any model views them."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from backthrough.stats import Blocks
from backthrough.tasks.series.forecasts import Model, far_reading, window_model
from backthrough.tasks.series.layout import time_unit
from backthrough.tasks.series.metrics import METRICS, Scorer
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.series.panel import Rows
from backthrough.tasks.series.view import Batch, View
from backthrough.tasks.series.windows import Windows
from backthrough.tasks.shared.arrays import Floats
from backthrough.uses import Sample, Scramble, affordable, donors_among
from backthrough.wording import listed

MOST_FORECASTS = 2_048  # A scramble has at most so many windows times leads.


def sampled_origins(windows: Windows, origins: Rows) -> Rows:
    room = min(2 * windows.at_once, MOST_FORECASTS // len(windows.layout.leads))
    return affordable(origins, room, len(windows.panel.recipe.sources))


def sample_of(model: Model, scorer: Scorer, blocks: Blocks, pools: list[Rows]) -> Sample | None:
    """Scramble the `scorer`'s windows with others from the first of the `pools` of origins that has them."""
    windows, origins = scorer.windows, scorer.origins
    recipe, layout = windows.panel.recipe, windows.layout
    spared = [each.name for each in far_reading(model) if each.name != "seasonal"]
    if model.kind == "blend":
        shares = model.fitted["shares"] * [each.name not in spared for each in model.members]
        members = tuple(each for each, share in zip(model.members, shares, strict=True) if share)
        model = replace(
            model, members=members, fitted={"shares": shares[shares > 0] / shares.sum()} if members else {}
        )
    if model.name in spared or (not model.members and model.kind == "blend"):
        return None
    own, donor = windows.batch(origins), windows.batch(_donors(windows, origins, pools))
    # Only another series has other attributes.
    static = [recipe.read.index(name) for name in recipe.static]
    donor.history[..., static] = own.history[..., static][donors_among(np.zeros(len(origins)))]

    @torch.no_grad()
    def errors(scramble: Scramble) -> Floats:
        view = View(windows.preprocessing, _scrambled(own, donor, scramble), unseen=False)
        given = {"seasonal": view.naive(Anchor.SEASONAL).transpose(1, 2)} if spared or model.members else {}
        return scorer.totals(window_model(model, given)(view).numpy())[:, 0]

    step, unit = time_unit(recipe.grid)
    return Sample(
        errors=errors,
        error_name=METRICS[scorer.main].label,
        squared=scorer.squared,
        blocks=blocks,
        inputs={
            source.name: [recipe.read.index(name) for name in source.columns]
            for source in recipe.sources
            if source.role != "target"
        },
        gaps=(
            (own.history - donor.history)[:, -1]
            / View(windows.preprocessing, own, unseen=False).spread[..., 0]
        ).numpy(),
        length=layout.lookback,
        step=step,
        unit=unit,
        # The donors are in phase, so no scramble shows what it is worth to see a whole season.
        lookbacks=range(layout.season_in_sight or 1, layout.lookback + 1),
        caveat=f"The blend was examined without {listed(spared)}, whose use of the past is not measured."
        * bool(spared),
    )


def _scrambled(own: Batch, donor: Batch, scramble: Scramble) -> Batch:
    def mixed(scramble: Scramble, ours: Tensor, theirs: Tensor) -> Tensor:
        return torch.from_numpy(scramble.applied(ours.numpy(), theirs.numpy()))

    batch = own._replace(history=mixed(scramble, own.history, donor.history))
    if own.known is not None and donor.known is not None and not scramble.kept:
        ahead = scramble.of_columns_from(own.history.shape[2] - own.known.shape[2])
        batch = batch._replace(known=mixed(ahead, own.known, donor.known))
    return batch


def _donors(windows: Windows, origins: Rows, pools: list[Rows]) -> Rows:
    """Seek for each window one of its own series that it does not overlap, at the same point of the season."""
    donors, series, layout = origins.copy(), windows.panel.series_of, windows.layout
    for period, pool in [(layout.season_in_sight or 1, pool) for pool in pools] + [(1, pools[-1])]:
        # A window that is out of phase is better only than none.
        wanting = np.abs(donors - origins) < (
            layout.lookback if period == (layout.season_in_sight or 1) else 1
        )
        if wanting.any():
            found = pool[donors_among(series[pool] * period + pool % period)[np.searchsorted(pool, origins)]]
            donors = np.where(wanting & (np.abs(found - origins) > np.abs(donors - origins)), found, donors)
    return donors
