"""The gradient-flow section of a comparison's report."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from backthrough.figures import Figure, Heatmap, Lines, Section, Table
from backthrough.flow.curves import decay
from backthrough.flow.jacobians import EXACT_WIDTH
from backthrough.flow.records import input_lags, measured, reach_of, sizes, span
from backthrough.flow.watch import Record

SUMMARY = "flow-summary"
FLOOR = -3.0  # of the heat map, in decades under its peak

_CURVE: dict[str, Any] = {"y": "log10", "low": "q25", "high": "q75", "y_title": "log10 of the gradient"}


def section(records: Mapping[str, Record | None]) -> Section:
    """Charts and tables for the cells' records, with time in the data's units."""
    cells = measured(records)
    paragraphs = [
        f"{cell} could not be measured. {record['failure']}"
        for cell, record in records.items()
        if record and cell not in cells
    ]
    if not cells:
        return Section(title="Gradient flow", paragraphs=paragraphs)
    paragraphs.append(
        "A cell can learn from a past input only if the gradient travels back that far. These charts follow "
        "it through the first recurrent layer of each cell's first fit, on validation cases. Lines are "
        "medians, bands hold the middle half of the cases, and one unit down is a tenth of the gradient."
    )
    if estimated := [cell for cell, record in cells.items() if not record["exact"]]:
        paragraphs.append(
            f"The states of {', '.join(estimated)} are more than {EXACT_WIDTH} wide, so their flow by step "
            "and by epoch is an estimate from below."
        )
    figures = [_summary(cells), *_flow(cells), *_by_input(cells), *_details(cells)]
    return Section(title="Gradient flow", paragraphs=paragraphs, figures=figures)


def _tidy(
    cells: Mapping[str, Record], tables: Mapping[str, Any], time: str = "", **labels: str
) -> pd.DataFrame:
    """One table from each cell's, with the column `time` turned from steps into the data's units."""
    frames = []
    for cell, table in tables.items():
        frame = pd.DataFrame(table, dtype=float)
        if time:
            frame[time] *= cells[cell]["step"]
        frames.append(frame.assign(model=cell, **labels)[["model", *labels, *frame.columns]])
    return pd.concat(frames, ignore_index=True)


def _each(cells: Mapping[str, Record], key: str) -> dict[str, Any]:
    return {cell: record[key] for cell, record in cells.items() if record[key]}


def _summary(cells: Mapping[str, Record]) -> Table:
    rows = []
    for cell, record in cells.items():
        state, step, unit = record["after"]["state"], record["step"], record["unit"]
        fall, furthest = decay(state["step"], sizes(state["log10"])), reach_of(record)
        rows.append(
            {
                "Cell": cell,
                "Gradient": fall.verdict,
                "log10 untrained": record["before"]["log10"][-1],
                "log10 trained": state["log10"][-1],
                "Factor a step": fall.factor,
                f"Half-life ({unit})": fall.half_life * step if fall.factor < 1 else None,
                f"Reach ({unit})": None if furthest is None else furthest * step,
            }
        )
    return Table(
        name=SUMMARY,
        title=f"The gradient across {span(record, record['length'])}",
        note="Reach is how far back a cell can "
        "learn: the last lag at which the gradient of the loss is 1% of its peak. The gradient vanishes if it "
        "ends below 0.01 (log10 of −2), which is a fault only if older inputs matter, and explodes above 100. That is "
        "the state's gradient and not the loss's, so the reach may still be long, above all if all steps are pooled.",
        data=pd.DataFrame(rows).round(2),
    )


def _flow(cells: Mapping[str, Record]) -> Iterator[Figure]:
    record = next(iter(cells.values()))
    trained = {cell: measures["state"] for cell, measures in _each(cells, "after").items()}
    stages = {"trained": trained, "untrained": _each(cells, "before")}
    yield Lines(
        name="flow-by-step",
        title="Flow by step",
        note="How much the state still depends on the state at the start of the window. A straight fall is "
        "exponential forgetting; the flatter the line, the longer the memory.",
        data=pd.concat([_tidy(cells, tables, "step", stage=stage) for stage, tables in stages.items()]),
        x="step",
        x_title=f"Time into the window ({record['unit']})",
        by="model",
        dash="stage",
        **_CURVE,
    )
    yield Lines(
        name="flow-by-epoch",
        title="Flow by epoch",
        note=f"The same across the whole {span(record, record['length'])}, as training goes on. A line that "
        "rises is a cell learning to remember.",
        data=_tidy(cells, _each(cells, "epochs")),
        x="epoch",
        x_title="Epoch",
        by="model",
        **_CURVE,
    )
    yield Lines(
        name="flow-of-loss",
        title="Gradient of the loss by lag",
        note="What training feeds back to the state at each lag. Where it is two units under its peak, "
        "little is learned.",
        data=_tidy(cells, _each(cells, "loss"), "lag"),
        x="lag",
        x_title=f"Lag ({record['unit']})",
        by="model",
        **_CURVE,
    )


def _by_input(cells: Mapping[str, Record]) -> Iterator[Figure]:
    record = next(iter(cells.values()))
    maps = []
    for cell, inputs in _each(cells, "inputs").items():
        peak = max(sizes(curve).max() for curve in inputs.values())
        if np.isfinite(peak):
            for name, curve in inputs.items():
                table = {"lag": input_lags(cells[cell]), "log10": np.maximum(sizes(curve) - peak, FLOOR)}
                maps.append(_tidy(cells, {cell: table}, "lag", input=name))
    if maps:
        yield Heatmap(
            name="flow-by-input",
            title="Gradient by input and lag",
            note="Which input, and how long ago, moves each recurrent layer most. The peak is 0, and anything under a "
            "thousandth of it is drawn as −3.",
            data=pd.concat(maps),
            x="lag",
            y="input",
            value="log10",
            panel="model",
            x_title=f"Lag ({record['unit']})",
            value_title="log10 of the share of the peak",
        )


def _details(cells: Mapping[str, Record]) -> Iterator[Figure]:
    unit = next(iter(cells.values()))["unit"]
    paths = [
        _tidy(cells, {cell: table}, "step", measure=measure)
        for cell, measures in _each(cells, "after").items()
        for measure, table in measures.items()
        if measure == "carry" or (measure != "state" and any(size is not None for size in table["log10"]))
    ]
    if paths:
        yield Lines(
            name="flow-by-path",
            title="Flow by step, path by path",
            note="c/h0 is the memory c against the first h, and so on. carry is the direct path alone, the "
            "product of the forget or update gates: where it matches the rest, the gates hold the memory.",
            data=pd.concat(paths),
            x="step",
            x_title=f"Time ({unit})",
            by="model",
            panel="measure",
            folded=True,
            **_CURVE,
        )
    gates = [
        (cell, gate, mean, 100 * closed, 100 * opened)
        for cell, saturation in _each(cells, "gates").items()
        for gate, (mean, closed, opened) in saturation.items()
    ]
    if gates:
        yield Table(
            name="gates",
            title="Saturation of the gates",
            note="A gate is closed below 0.1 and open above 0.9. There it is a switch, and learns slowly. The shares "
            f"pool every unit and step of {next(iter(cells.values()))['windows']} validation cases.",
            data=pd.DataFrame(gates, columns=["Cell", "Gate", "Mean", "Closed (%)", "Open (%)"]),
            folded=True,
        )
    scales = {
        cell: {"rank": range(1, len(steps) + 1), "time_scale": np.sort(np.array(steps, float))}
        for cell, steps in _each(cells, "time_scales").items()
    }
    if scales:
        yield Lines(
            name="time-scales",
            title="Time scale of each unit",
            note="How long the gates let each unit's memory last, until 37% is left. A few slow units are "
            "enough for a long memory.",
            data=_tidy(cells, scales, "time_scale"),
            x="rank",
            y="time_scale",
            x_title="Units, fastest first",
            y_title=f"Time scale ({unit})",
            by="model",
            log_y=True,
            folded=True,
        )
