"""The report shows where the chosen model goes wrong: by class or size of target, by group, and case by case."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from backthrough.figures import Bars, Figure, Heatmap, Lines, Section, Table
from backthrough.stats import Metric
from backthrough.stats.wording import figure
from backthrough.tables.series.rows import natural
from backthrough.tasks import Fit, Results
from backthrough.tasks.sequences.dataset import Dataset
from backthrough.tasks.sequences.network import SequenceNetwork
from backthrough.tasks.sequences.sound import HOP
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.division import Division
from backthrough.tasks.shared.target_charts import MOST_SHOWN, against_truth, handed_over
from backthrough.tasks.shared.targets import Classes, Numbers
from backthrough.wording import counted

_MOST_GROUPS, _LISTED = 20, 20
_DRAWN, _DRAWN_INPUTS, _DRAWN_STEPS = 3, 5, 400


def sections(
    results: Results[SequenceNetwork], dataset: Dataset, division: Division, target: Classes | Numbers
) -> list[Section]:
    tests = division.tests
    every = pd.concat(_cases(fit, dataset, tests[fit.fold]) for fit in results.fits)
    own = pd.concat(
        [_cases(fit, dataset, tests[fit.fold]) for fit in handed_over(results)], ignore_index=True
    )
    named = own[["model", "true", "predicted"]].assign(case=np.array(dataset.names, object)[own["sequence"]])
    overall, metric = against_truth(target, named, dataset.target), target.metrics[0]
    groups = division.suspect if division.group is None else division.group
    figures = [overall, *_by_group(every, dataset, groups, metric), *_worst(own, dataset)]
    about = f"These are the test predictions of {results.best}" + (
        ", each from the fold that held its sequence out." if tests[1:] else "."
    )
    return [Section(title="Predictions", paragraphs=[about], figures=figures)]


def _cases(fit: Fit, dataset: Dataset, test: Indices) -> pd.DataFrame:
    """List a fit's test cases that have a target."""
    assert fit.outcome is not None
    cases = dataset.cases(test)
    scored = np.isfinite(dataset.truth[cases])
    found = {name: fit.outcome.arrays[name] for name in ("predicted", "missed")}
    frame = pd.DataFrame({"case": cases[scored], "sequence": dataset.owners(test)[scored], **found})
    truth = dataset.truth[frame["case"]]
    # The mean of `score` is the accuracy, or the square of the RMSE.
    score = frame["predicted"] == truth if dataset.classes else (frame["predicted"] - truth) ** 2
    return frame.assign(true=truth, score=score.astype(float), model=fit.name)


def _by_group(
    every: pd.DataFrame, dataset: Dataset, groups: pd.Series | None, metric: Metric
) -> list[Figure]:
    """Break the score down by `--group`, by the column that looks like one, or else by length."""
    if groups is None:
        lengths = pd.Series(dataset.steps.lengths)
        bins = lengths.groupby((lengths.rank(method="min") - 1) * 4 // len(lengths))
        shortest, longest = (bins.transform(end).astype(str) for end in ("min", "max"))
        groups = shortest.where(shortest == longest, shortest + " to " + longest).rename("length in steps")
    named = every.assign(group=groups.to_numpy(object)[every["sequence"]]).dropna(subset="group")
    scores = named.groupby(["group", "model"], sort=False)["score"].mean() ** (1 if dataset.classes else 0.5)
    table = scores.unstack()[list(every["model"].unique())]
    if len(table) < 2:
        return []
    table = table.loc[sorted(table.index, key=natural)]
    table.insert(0, "test sequences", named.groupby("group")["sequence"].nunique())
    hardest = table.iloc[:, 1:].median(axis=1).map(metric.loss).nlargest(_MOST_GROUPS).index
    shown = table[table.index.isin(hardest)].iloc[:, 1:]
    return [
        Bars(
            name="score-by-group",
            title=f"Score by {groups.name}",
            note="A bar pools the test cases of its group over the seeds."
            + f" The {len(shown)} hardest of {len(table):,} are shown." * (len(shown) < len(table)),
            data=shown.melt(value_name=metric.key, ignore_index=False).reset_index(),
            x="group",
            y=metric.key,
            by="model",
            x_title=str(groups.name),
            y_title=f"Test {metric.heading}",
        ),
        Table(
            name="groups",
            title=f"Test {metric.label} by {groups.name}, as a table",
            data=table.rename_axis(columns=None).reset_index(),
            digits=3 if dataset.classes else None,
            folded=True,
            file_only=len(table) > 10 * _MOST_GROUPS,
        ),
    ]


def _worst(own: pd.DataFrame, dataset: Dataset) -> list[Figure]:
    """List the sequences that were missed by most, and draw the first few."""
    each = own.groupby("sequence").agg(
        {"missed": "mean", "true": "first", "predicted": "first", "case": "size"}
    )
    each = each.nlargest(_LISTED, "missed")
    measure = "probability off the truth" if dataset.classes else "absolute error"
    table = pd.DataFrame({"sequence": [dataset.names[at] for at in each.index]})
    if dataset.settings.each_step and each["case"].max() > 1:
        table["steps scored"], measure = each["case"].to_numpy(), f"mean {measure}"
    else:
        for column in ("true", "predicted"):
            table[column] = (
                np.array(dataset.classes)[each[column].astype(int)]
                if dataset.classes
                else each[column].to_numpy()
            )
    table[measure] = each["missed"].to_numpy()
    drawn = {
        f"No. {at + 1}: {_caption(row)}": each.index[at]
        for at, row in enumerate(table[:_DRAWN].to_dict("records"))
    }
    if "true" not in table:
        picture: Figure = _along_time(own, dataset, drawn)
    else:
        picture = _sounds(dataset, drawn) if dataset.settings.rate else _inputs(dataset, drawn)
    note = "A wrong label in the data often shows here first."
    return [
        picture,
        Table(
            name="worst",
            title=f"The worst {counted(len(table), 'sequence')}",
            note=note,
            data=table,
            folded=True,
        ),
    ]


def _caption(row: Mapping[Hashable, Any]) -> str:
    if "true" not in row:
        return str(row["sequence"])
    true, said = (
        value if isinstance(value, str) else figure(value) for value in (row["true"], row["predicted"])
    )
    outcome = "right but least surely" if true == said else f"taken for {said}"
    return f"{row['sequence']} (truly {true}, {outcome})"


def _thinned(dataset: Dataset, sequence: int, most: int) -> Indices:
    rows = dataset.steps.rows_of(np.array([sequence]))
    return rows[:: -(-len(rows) // most)]


def _inputs(dataset: Dataset, drawn: dict[str, int]) -> Lines:
    values = pd.DataFrame(dataset.steps.values[:, :_DRAWN_INPUTS], columns=dataset.inputs[:_DRAWN_INPUTS])
    values = ((values - values.mean()) / values.std()).dropna(axis=1, how="all")
    parts = [
        pd.DataFrame(
            {
                "sequence": title,
                "step": dataset.steps.position[rows] + 1,
                "input": name,
                "value": column.iloc[rows],
            }
        )
        for title, sequence in drawn.items()
        for rows in [_thinned(dataset, sequence, _DRAWN_STEPS)]
        for name, column in values.items()
    ]
    return Lines(
        name="worst-cases",
        title="The worst cases",
        note="Each input is drawn in its spreads from its mean."
        + f" The first {_DRAWN_INPUTS} of {len(dataset.inputs):,} are shown."
        * (len(dataset.inputs) > _DRAWN_INPUTS),
        data=pd.concat(parts) if parts else pd.DataFrame(columns=["sequence", "step", "input", "value"]),
        x="step",
        y="value",
        by="input",
        panel="sequence",
        x_title="Step",
        y_title="Input",
    )


def _sounds(dataset: Dataset, drawn: dict[str, int]) -> Heatmap:
    bands = [at for at, name in enumerate(dataset.inputs) if name.startswith("band ")]
    rows = [
        (
            title,
            round(1000 * HOP * dataset.steps.position[row]),
            dataset.inputs[band],
            10 / np.log(10) * value,
        )
        for title, sequence in drawn.items()
        for row in _thinned(dataset, sequence, _DRAWN_STEPS // 4)
        for band, value in zip(bands[::-1], dataset.steps.values[row, bands[::-1]], strict=True)
    ]
    return Heatmap(
        name="worst-cases",
        title="The worst cases",
        note="These are the frames that the models read, with the lowest band at the bottom.",
        data=pd.DataFrame(rows, columns=["sequence", "ms", "band", "dB"]),
        x="ms",
        y="band",
        value="dB",
        panel="sequence",
        x_title="Time (ms)",
        value_title="Power (dB)",
    )


def _along_time(own: pd.DataFrame, dataset: Dataset, drawn: dict[str, int]) -> Lines:
    parts = []
    for title, sequence in drawn.items():
        cases = own[own["sequence"] == sequence]
        cases = cases.iloc[:: -(-len(cases) // _DRAWN_STEPS)]
        for line, column in (("observed", "true"), (cases["model"].iloc[0], "predicted")):
            steps = dataset.steps.position[cases["case"]] + 1
            value = cases[column] + bool(dataset.classes)
            parts.append(pd.DataFrame({"sequence": title, "step": steps, "line": line, "value": value}))
    numbered = ", ".join(f"{at + 1} is {name}" for at, name in enumerate(dataset.classes[:MOST_SHOWN]))
    return Lines(
        name="worst-cases",
        title="The worst cases",
        note="Each prediction uses only the steps up to its own."
        + f" Of the classes, {numbered}." * bool(numbered),
        data=pd.concat(parts),
        x="step",
        y="value",
        by="line",
        panel="sequence",
        x_title="Step",
        y_title=dataset.target,
    )
