"""A window's precedents are the origins that lie whole seasons before it. They show how the series behaves lately.

A state of a few dozen numbers cannot keep that, and weights that were trained months ago do not know it. So each
forecast gets a small regression of its own, of what followed each precedent on how things stood there:

    value at each lead − value now  ~  level, changes within the last season, and the day of the week

What that leaves is regressed, over all leads at once, on what it leaves of the season before and of the known inputs.
Nothing is trained, and a missing value is NaN. It is written in PyTorch, so that exports run the same code.
"""

import math
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from backthrough.tasks.series.calendar import DAY
from backthrough.tasks.series.layout import WindowLayout
from backthrough.tasks.series.naive import seasonal_lags
from backthrough.tasks.series.oddities import mean_changes
from backthrough.tasks.series.panel import Flags, Panel, Rows
from backthrough.tasks.series.splits import sample

FEWEST, MOST, FARTHEST = 3, 41, 100_000  # These count precedents, and then rows.
MANY_DAYS, FEW_LEADS = 400, 3
MOST_TRIED, MOST_TRIED_VALUES = 2_000, 24_000  # They must beat the naive forecasts on so many windows.
FADING = 0.97  # A precedent counts this much less with each season of its age.
PENALTY, LEAD_PENALTY = 2.5, 5.0  # These suit values in units of their mean deviation.
WILDEST = 8.0  # A regressor is held within so many of those units.
HALF_TRUSTED = 5.0  # Precedents of this total weight are trusted by half.
SHARES_OF_SEASON = 1 / 8, 1 / 3, 2 / 3, 1
TINY = 1e-30  # ONNX Runtime drops the addition of a number that is 0 in float32.
VALUES_AT_ONCE, MOST_KEPT = 250_000, 80_000_000
WEEKDAY = 1.5  # The size of the regressor that marks a day of the week.


class Lessons(NamedTuple):
    """These are (B, K, L) and in the data's units, unless they say otherwise."""

    change: Tensor  # The forecast, less the last value.
    spread: Tensor  # The regression's mean absolute residual.
    trust: Tensor  # This goes from 0 with no precedent towards 1 with many.
    surprise: Tensor  # How unusual the value a season before each lead is.
    known: Tensor  # (B, known columns, L) How unusual each known input is.

    @classmethod
    def of(cls, packed: Tensor, targets: int) -> "Lessons":
        """Take apart what `consult` gives."""
        packed = packed.double()
        change, spread, trust, surprise = (packed[:, n * targets : (n + 1) * targets] for n in range(4))
        return cls(change, spread, trust, surprise, packed[:, 4 * targets :])


def with_precedents(layout: WindowLayout, panel: Panel, ends: Rows) -> WindowLayout:
    """Give windows their precedents if the rows before `ends`, where training stops, say that they will help.

    With few leads and over a year of days to train on, a cell learns as much by itself.
    """
    season, seconds = layout.season, panel.recipe.grid.seconds
    if season is None or not panel.recipe.history:
        return layout
    trained, longest = np.median(ends - panel.starts), (panel.ends - panel.starts).max()
    few, count = ((min(int(n), FARTHEST) - layout.leads[-1]) // season - 1 for n in (trained, longest))
    weekly = season % 24 == 0 if seconds is None else season * seconds == DAY
    if few < FEWEST or (weekly and trained > MANY_DAYS * season and len(layout.leads) <= FEW_LEADS):
        return layout
    tried = replace(layout, precedents=min(count, MOST), weekly=weekly)
    return tried if _share_of_error(tried, panel, ends) < 1 else layout


def _share_of_error(layout: WindowLayout, panel: Panel, ends: Rows) -> float:
    """Set the precedents' error against that of the better naive forecast, on the second half of the training rows."""
    rows, series, targets = np.arange(len(panel)), panel.series_of, len(panel.recipe.targets)
    half, lasts = (ends - panel.starts)[series] // 2, ends[series] - layout.leads[-1]
    late = (rows >= panel.starts[series] + np.maximum(half - layout.leads[-1], layout.season or 1)) & (
        rows < lasts
    )
    if not len(
        origins := sample(np.flatnonzero(late), min(MOST_TRIED, MOST_TRIED_VALUES // len(layout.leads)))
    ):
        return math.inf
    lessons, values = Lessons.of(lessons_at(panel, layout, origins), targets), panel.values[:, :targets]
    last, truth = values[origins, None], panel.truth[origins[:, None] + layout.leads]
    naive = np.stack(np.broadcast_arrays(last, values[origins[:, None] - seasonal_lags(layout)]))
    change, trust = (each.transpose(1, 2).numpy() for each in (lessons.change, lessons.trust))
    scale = mean_changes(panel, layout, panel.starts, ends)[series[origins], None]
    errors = np.abs([naive - truth, naive + (last + change - naive) * trust - truth])
    errors = np.nansum(errors / np.where(scale > 0, scale, np.inf), axis=2)  # (without and with, naive, L, K)
    without, helped = errors.min(axis=1).sum(axis=(1, 2))
    return float(helped / without) if without else math.inf


def offsets(layout: WindowLayout) -> Rows:
    """Give the rows (1 + precedents, n) that are read, counted from the origin. The window's own come first.

    Each has its origin, a few rows before that, the season before each lead, and the leads.
    """
    season = layout.season or 1
    ages = np.append(0, np.arange(layout.precedents) + math.ceil(layout.leads[-1] / season))
    lags = np.unique(np.ceil([0, 1, *(season * share for share in SHARES_OF_SEASON)])).astype(np.intp)
    return np.asarray(np.concatenate([-lags, -seasonal_lags(layout), layout.leads]) - season * ages[:, None])


def rows_at(panel: Panel, layout: WindowLayout, origins: Rows) -> Tensor:
    """Read the targets and the known inputs (B, columns, 1 + precedents, n) at the `offsets` from each origin."""
    steps, series = offsets(layout), panel.series_of[origins, None, None]
    rows = origins[:, None, None] + steps
    outside = (rows < panel.starts[series]) | (rows >= panel.ends[series])
    targets = len(panel.recipe.targets)
    values = np.stack(
        [column.take(rows, mode="clip") for column in (*panel.values.T[:targets], *panel.known.T)]
    )
    values[:, outside] = values[:targets, :, steps > 0] = np.nan
    return torch.from_numpy(values).transpose(0, 1)


def lessons_from(layout: WindowLayout, history: Tensor, known: Tensor | None, targets: int) -> Tensor:
    """Consult the precedents within an export's `history` (B, reach, columns) and `known` (B, L, known columns)."""
    past, future = (
        history[:, :, :targets],
        history[:, -1:, :targets].expand(-1, len(layout.leads), -1) * math.nan,
    )
    if known is not None:
        past, future = torch.cat([past, history[:, :, -known.shape[2] :]], 2), torch.cat([future, known], 2)
    places = offsets(layout) + layout.reach - 1
    places[0, -len(layout.leads) :] = layout.reach + np.arange(len(layout.leads))
    rows = torch.cat([past, future], 1).transpose(1, 2).index_select(2, torch.from_numpy(places.ravel()))
    return consult(layout, rows.unflatten(2, places.shape), targets)


def consult(layout: WindowLayout, rows: Tensor, targets: int) -> Tensor:
    """Turn what `rows_at` gives into `Lessons` (B, 4·K + known columns, L), as float32."""
    leads, has_known = len(layout.leads), rows.shape[1] > targets
    lags, ages = rows.shape[3] - 2 * leads, torch.from_numpy(-offsets(layout)[:, :1] // (layout.season or 1))
    changes = rows - rows[:, :, :, :1]
    own, known = changes[:, :targets], changes[:, targets:, :, -leads:]
    level = rows[:, :targets, :, :lags].mean(3, keepdim=True)
    # A precedent that lacks a value has no weight. Nor has the window itself, which lacks its leads.
    total = own.sum(3, keepdim=True)
    if has_known:
        total = total + known.sum(3, keepdim=True).sum(1, keepdim=True)
    weight = _present(total * 0 + FADING ** ages.double())
    squared = weight.sum(2, keepdim=True) * weight.sum(2, keepdim=True)
    # A precedent with a spike would rule the squared error.
    wild = _centred(own[:, :, :, -leads:], weight)[0].abs().mean(3, keepdim=True)
    wild = (wild / (_mean(wild, weight) + TINY)).clamp_min(1.0)
    weight = weight / (wild * wild)

    own, mean = _centred(torch.cat([level, own[:, :, :, 1:]], 3), weight)
    unit = _unit(own[:, :, :, 1:], rows[:, :targets], weight)
    own = own / unit
    x, y = _held(own[:, :, :, :lags]), own[:, :, :, lags:]
    if layout.weekly:
        days = x[:, :, :, :1] * 0 + WEEKDAY * (ages % 7 == torch.arange(7)).double()
        x = torch.cat([x, days - _mean(days, weight)], 3)
    if has_known:
        known, _ = _centred(known, weight[:, :1])
        known_unit = _unit(known, rows[:, targets:], weight[:, :1])
        known = _held(known / known_unit).transpose(1, 2).flatten(2)
        y = torch.cat([known[:, None].expand(-1, targets, -1, -1), y], 3)
    left = _residuals(x, y, weight, PENALTY).unflatten(3, (-1, leads)).transpose(3, 4).flatten(2, 3)
    others, each = left[:, :, :, :-1], weight.expand(-1, -1, -1, leads).flatten(2)[:, :, :, None]
    left = (
        _residuals(_held(others), left[:, :, :, -1:], each, LEAD_PENALTY).flatten(2).unflatten(2, (-1, leads))
    )

    # The window's own leads stood at the mean, so their residual is what the regression adds to that, negated.
    surprises = others[:, :, :leads].transpose(2, 3)
    parts = [
        mean[:, :, :, -leads:] - left[:, :, :1] * unit,
        _mean(left.abs(), weight) * unit,
        (squared / (squared + HALF_TRUSTED**2)).expand(-1, -1, -1, leads),
        surprises[:, :, -1:] * unit,
    ]
    if has_known:
        parts.append(surprises[:, :1, :-1].transpose(1, 2) * known_unit)
    return torch.cat(parts, 1).flatten(2).float()


def _residuals(x: Tensor, y: Tensor, weight: Tensor, penalty: float) -> Tensor:
    """Give what a weighted ridge regression leaves of `y`. ONNX has no solver, so this is Gauss and Jordan's."""
    weighted, identity = (x * weight).transpose(2, 3), torch.eye(x.shape[3], dtype=x.dtype)
    gram = weighted.matmul(x)
    both = torch.cat([gram + penalty * identity, gram * 0 + identity], 3)
    for j in range(len(identity)):
        row = both[:, :, j : j + 1] / both[:, :, j : j + 1, j : j + 1]
        both = both - (both[:, :, :, j : j + 1] - identity[:, j : j + 1]) * row
    return y - x.matmul(both[:, :, :, len(identity) :].matmul(weighted.matmul(y)))


def _centred(values: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Give the deviations from the precedents' mean, which are 0 for a missing value, and that mean."""
    mean = _mean(_present(values), weight)
    return _present(values - mean), mean


def _unit(deviations: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """Give a column's mean absolute deviation. The rounding errors of its `rows` must not pass for one."""
    rounding = _present(rows[:, :, :1, :1]).abs() * 1e-11 + TINY
    return _mean(deviations.abs(), weight).mean(3, keepdim=True) + rounding


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    return weight.transpose(2, 3).matmul(values) / (weight.sum(2, keepdim=True) + TINY)


def _present(values: Tensor) -> Tensor:
    return values.where(values >= -math.inf, 0.0)


def _held(values: Tensor) -> Tensor:
    return values.clamp_min(-WILDEST).minimum(torch.tensor(WILDEST))


def consulted(panel: Panel, layout: WindowLayout, origins: Rows, reach: int) -> Tensor:
    """Consult those precedents of each origin that lie within its last `reach` rows."""
    targets, steps, lessons = len(panel.recipe.targets), offsets(layout), []
    size = max(VALUES_AT_ONCE // (steps.size * (targets + len(panel.recipe.known))), 1)
    for piece in np.split(origins, range(size, len(origins), size)):
        rows = rows_at(panel, layout, piece)
        rows.numpy()[:, :, steps <= -reach] = np.nan
        lessons.append(consult(layout, rows, targets))
    return torch.cat(lessons)


_KEPT: WeakKeyDictionary[Panel, dict[WindowLayout, tuple[NDArray[np.float32], Flags]]] = WeakKeyDictionary()


def lessons_at(panel: Panel, layout: WindowLayout, origins: Rows) -> Tensor:
    """Consult each origin's precedents. Every model asks again, so the answers are kept if there is room."""
    shape = len(panel), 4 * len(panel.recipe.targets) + len(panel.recipe.known), len(layout.leads)
    if math.prod(shape) > MOST_KEPT:
        return consulted(panel, layout, origins, layout.reach)
    if layout not in (kept := _KEPT.setdefault(panel, {})):
        kept[layout] = np.zeros(shape, np.float32), np.zeros(len(panel), bool)
    lessons, done = kept[layout]
    if len(new := origins[~done[origins]]):
        lessons[new], done[new] = consulted(panel, layout, new, layout.reach).numpy(), True
    return torch.from_numpy(lessons[origins])
