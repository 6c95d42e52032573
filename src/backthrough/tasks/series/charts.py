"""The report's sections on forecasts: against the truth, by lead, by target and by series."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from backthrough.figures import Figure, Lines, Section, Table
from backthrough.tasks import Results
from backthrough.tasks.series.layout import WindowLayout, time_unit
from backthrough.tasks.series.metrics import BY_LEAD, METRICS, Main
from backthrough.tasks.series.model import Forecaster
from backthrough.tasks.series.panel import Panel
from backthrough.tasks.shared.arrays import Floats

MOST_PANELS = 6
INTERVALS, TARGETS, BLEND = "intervals", "scores-by-target", "blend"  # Sentences name these tables.
_POOLED = "A row pools its test values, over any folds and seeds."


def sections(
    panel: Panel,
    layout: WindowLayout,
    levels: Sequence[float],
    share: float,
    main: Main,
    results: Results[Forecaster],
) -> list[Section]:
    by_lead = _by_lead(panel, layout, results).drop(columns=[] if main == "rmsse" else ["rmsse"])
    errors: list[Figure] = []
    if len(layout.leads) > 1:
        errors += _lead_figures(panel, by_lead, main)
    if len(panel.recipe.targets) > 1:
        errors.append(_target_table(panel, main, results))
    if len(panel.ids) > 1:
        errors.append(_series_table(panel, main, results))
    forecasts = [
        _against_truth(panel, share, main, results),
        _interval_table(panel, share, results),
        _calibration(levels, results),
    ]
    if shares := blend_shares(results):
        data = pd.DataFrame(shares.items(), columns=["Model", "Share (%)"])
        forecasts.append(
            Table(name=BLEND, title="What the blend is made of", data=data, digits=0, folded=True)
        )
    found = [Section(title="Forecasts", figures=forecasts)]
    return [*found, Section(title="Where the errors are", figures=errors)] if errors else found


def blend_shares(results: Results[Forecaster]) -> dict[str, float]:
    """Give each member's per cent of the model that is handed over, the largest first."""
    shares, blend = Counter[str](), results.of(results.best)[-1].outcome
    if blend and blend.members:
        for (name, _), share in zip(blend.members, blend.fitted["shares"], strict=True):
            shares[name] += 100 * share
    return dict(shares.most_common())


def by_target(results: Results[Forecaster], name: str) -> Floats:
    """Give a model's `METRICS` for each target, as means over its fits."""
    return np.asarray(np.mean(_stored(results, name, "by_target"), axis=0))


def _stored(results: Results[Forecaster], name: str, key: str) -> list[Floats]:
    return [fit.outcome.arrays[key] for fit in results.of(name) if fit.outcome is not None]


def _pooled(results: Results[Forecaster], name: str, key: str) -> Floats:
    """Add up sums over the folds, and average them over the seeds, so that a test value counts once."""
    folds = [fit.fold for fit in results.of(name)]
    shares = [
        array / folds.count(fold) for fold, array in zip(folds, _stored(results, name, key), strict=True)
    ]
    return np.asarray(np.sum(shares, axis=0))


def _against_truth(panel: Panel, share: float, main: Main, results: Results[Forecaster]) -> Lines:
    """The best model with its interval, and the best of another kind."""
    last = max(fit.fold for fit in results.fits)
    outcomes = [(fit, fit.outcome) for fit in results.fits if fit.fold == last and fit.outcome is not None]
    outcomes.sort(key=lambda pair: (pair[0].name != results.best, pair[1].validation[main]))
    leader = outcomes[0]
    shown = [leader, *[pair for pair in outcomes if pair[0].kind != leader[0].kind][:1]]

    leads = leader[1].arrays["excerpt_lead"]
    rows, lead = leader[1].arrays["excerpt_origins"] + leads, int(leads.max())
    several_leads = bool(leads.min() < lead)
    frames = []
    for series in np.unique(panel.series_of[rows])[:MOST_PANELS]:
        mine = panel.series_of[rows] == series
        stretch = np.arange(rows[mine][0], rows[mine][-1] + 1)  # rows without a forecast break the line
        if not several_leads and len(stretch) > 2 * mine.sum():  # It would fall apart into single points.
            stretch = rows[mine]
        for k, target in enumerate(panel.recipe.targets[:MOST_PANELS]):
            name = panel.ids[series]
            label = target if name is None else f"{name}: {target}"
            base = pd.DataFrame({"series": label, "time": panel.times[stretch]}, index=stretch)
            frames.append(base.assign(model="observed", value=panel.truth[stretch, k]))
            for fit, outcome in reversed(shown):  # The leader is drawn on top.
                values = outcome.arrays["excerpt"][:, mine, k].T
                line = pd.DataFrame(values, index=rows[mine], columns=["value", "low", "high"])
                frames.append(base.assign(model=fit.name).join(line if fit is leader[0] else line["value"]))
    data = pd.concat(frames, ignore_index=True)
    several = data["series"].nunique() > 1
    return Lines(
        name="forecast",
        title=f"Forecast against truth, {'up to ' * several_leads}{panel.recipe.grid.span(lead)} ahead"
        if lead
        else "Simulation against truth",
        note=(
            "The stretch of the test period around its highest value. "
            f"Each {'piece' if several_leads else 'point'} of a model's line is a separate forecast, and the band"
            f" is the {100 * share:g}% prediction interval of {leader[0].name}."
        ),
        data=data,
        x="time",
        y="value",
        by="model",
        low="low",
        high="high",
        panel="series" if several else None,
        shared_scale=False,
        x_title="Time" if panel.recipe.grid.dated else "Step",
        y_title="Value" if several else panel.recipe.targets[0],
    )


def _by_lead(panel: Panel, layout: WindowLayout, results: Results[Forecaster]) -> pd.DataFrame:
    step, _ = time_unit(panel.recipe.grid)
    index = pd.MultiIndex.from_product(
        [[lead * step for lead in layout.leads], list(panel.recipe.targets)], names=["lead", "target"]
    )
    frames = {}
    for name in results.names:
        sums = _pooled(results, name, "by_lead").reshape(1 + len(BY_LEAD), -1)
        scores = pd.DataFrame(sums[1:].T, index=index, columns=BY_LEAD).div(sums[0], axis=0)
        frames[name] = scores.assign(count=sums[0].round().astype(int))
    frame = pd.concat(frames, names=["model"]).reset_index()
    return frame.assign(mse=np.sqrt(frame["mse"]), rmsse=np.sqrt(frame["rmsse"])).rename(
        columns={"mse": "rmse"}
    )


def _lead_figures(panel: Panel, by_lead: pd.DataFrame, main: Main) -> list[Figure]:
    _, unit = time_unit(panel.recipe.grid)
    several = len(panel.recipe.targets) > 1
    chart = Lines(
        name="error-by-lead",
        title="Test error by lead",
        note="Lower is better. A model earns its keep at the leads where its line lies below the baselines'.",
        data=by_lead,
        x="lead",
        y=main,
        by="model",
        panel="target" if several else None,
        shared_scale=False,
        x_title=f"Lead ({unit})",
        y_title=METRICS[main].label,
    )
    headings = {key: metric.label for key, metric in METRICS.items()}
    headings |= {"model": "Model", "lead": f"Lead ({unit})", "target": "Target"}
    headings |= {"coverage": "Interval coverage", "width": "Interval width", "count": "Test values"}
    data = by_lead.sort_values("lead", kind="stable").drop(columns=[] if several else ["target"])
    data = data[list(dict.fromkeys([*data.columns[: 2 + several], main, *data.columns]))]
    table = Table(
        name="scores-by-lead",
        title="Scores by lead",
        note=_POOLED,
        data=data.rename(columns=headings),
        folded=True,
    )
    return [chart, table]


def _interval_table(panel: Panel, share: float, results: Results[Forecaster]) -> Table:
    rows = []
    for name in results.names:
        sums = np.array([each.sum(axis=1) for each in _stored(results, name, "by_lead")])
        counts = _pooled(results, name, "by_lead")[0].sum(axis=0)
        for k, target in enumerate(panel.recipe.targets):
            if counts[k]:  # These are means over fits, as in the table of every score.
                inside, width = pd.DataFrame(sums[:, -2:, k]).div(sums[:, 0, k], axis=0).mean()
                rows.append((name, target, round(counts[k]), 100 * inside, width))
    data = pd.DataFrame(rows, columns=["Model", "Target", "Test values", "Inside (%)", "Mean width"])
    return Table(
        name=INTERVALS,
        title=f"{100 * share:g}% prediction intervals",
        note=(
            "Each was set on validation data, and then followed the errors that had come due. Among models that "
            f"hold about {100 * share:g}% of the test values, the narrowest interval is the most useful."
        ),
        data=data if len(panel.recipe.targets) > 1 else data.drop(columns="Target"),
    )


def _calibration(levels: Sequence[float], results: Results[Forecaster]) -> Lines:
    promised = 100 * np.array(levels)
    frames = [pd.DataFrame({"model": "ideal", "level": promised, "below": promised})]
    for name in dict.fromkeys(filter(None, [results.best, results.best_cell])):
        count, *ends = np.sum(_stored(results, name, "below"), axis=0)
        # A quantile that many values equal, as zeros do, is right for any share from those under it to those up to it.
        below = np.clip(promised, *(100 * each / np.where(count > 0, count, np.nan) for each in ends))
        frames.append(pd.DataFrame({"model": name, "level": promised, "below": below}))
    return Lines(
        name="calibration",
        title="Calibration of the quantiles",
        note=(
            "A quantile is right if that share of the test values falls below it. A line that is flatter than "
            "the ideal means that the quantiles lie too close together, and one above it that they are too high. "
            "A value that all the quantiles gave exactly, such as a certain zero, is left out."
        ),
        data=pd.concat(frames, ignore_index=True),
        x="level",
        y="below",
        by="model",
        x_title="Quantile (%)",
        y_title="Test values below it (%)",
    )


def _target_table(panel: Panel, main: Main, results: Results[Forecaster]) -> Table:
    means = {name: by_target(results, name) for name in results.names}
    rows = [
        (target, name, *means[name][k]) for k, target in enumerate(panel.recipe.targets) for name in means
    ]
    data = pd.DataFrame(rows, columns=["Target", "Model", *(metric.heading for metric in METRICS.values())])
    data = data.drop(columns=[] if main == "rmsse" else ["RMSSE"])
    return Table(
        name=TARGETS,
        title="Scores by target",
        note="Scores are means over fits, in each target's own units. MASE alone can be pooled over targets.",
        data=data[list(dict.fromkeys(["Target", "Model", METRICS[main].heading, *data.columns]))],
    )


def _series_table(panel: Panel, main: Main, results: Results[Forecaster]) -> Table:
    columns = {}
    for name in results.names:
        sums = _pooled(results, name, "by_series")
        columns[name] = (sums[1] / np.where(sums[0] > 0, sums[0], np.nan)) ** (0.5 if main == "rmsse" else 1)
    data = pd.DataFrame(columns, index=pd.Index(panel.ids, name="Series")).dropna(how="all")
    wins = data.idxmin(axis=1).value_counts()
    lowest = ", ".join(f"{name} on {count:,}" for name, count in wins.items())
    counts = pd.Series(
        _pooled(results, results.best, "by_series")[0].round().astype(int), pd.Index(panel.ids)
    )
    return Table(
        name="scores-by-series",
        title=f"Test {'RMSSE' if main == 'rmsse' else 'MASE'} by series",
        note=f"The lowest error was that of {lowest}. {_POOLED}",
        data=data.assign(**{"Test values": counts}).reset_index(),
        folded=len(data) > 12,
    )
