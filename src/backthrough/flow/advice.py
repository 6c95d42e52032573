"""From the measurements of a comparison to the flag that is worth trying next."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from backthrough.flow.curves import decay, reach
from backthrough.flow.records import (
    input_lags,
    length_flag,
    measured,
    part_of_window,
    reach_of,
    sizes,
    span,
    takes,
)
from backthrough.flow.watch import Record

SAME = 0.01  # errors within this share of each other count as the same
STILL_FALLING = 0.03  # the least gain from the oldest quarter of the window that argues for a longer one


def advise(
    records: Mapping[str, Record | None],
    *,
    best: str | None = None,
    init: str = "default",
    clip: float = 1.0,
    truncate: int | None = None,
    diverged: Sequence[str] = (),
    beaten_by: str | None = None,
) -> list[str]:
    """Sentences on what to change.

    `best` is the cell that did best on validation data, and `beaten_by` a baseline that did better still.
    """
    cells = measured(records)
    sentences = list(_stability(cells, diverged, init, clip))
    if not cells:
        return sentences
    best = best if best in cells else min(cells, key=lambda cell: _full_error(cells[cell]))
    record = cells[best]
    furthest = reach_of(record)
    needed = _needed(record)
    sentences += _window(best, record, needed, beaten_by)
    if furthest is not None:
        sentences += _vanishing(best, cells, furthest, init)
        sentences += _truncation(best, record, furthest, truncate)
    if not sentences:
        sentences.append(_all_is_well(best, record, furthest, needed, beaten_by))
    return sentences + list(_strongest_input(best, record))


def _full_error(record: Record) -> float:
    return float(record["ablation"]["error"][-1]) if record["ablation"] else 0.0


def _verdict(record: Record) -> str:
    state = record["after"]["state"]
    return decay(state["step"], sizes(state["log10"])).verdict


def _stability(cells: Mapping[str, Record], diverged: Sequence[str], init: str, clip: float) -> Iterator[str]:
    tighter = f"`--clip {clip / 4 if 0 < clip <= 4 else 1:g}`"
    if diverged:
        yield f"Training diverged for {', '.join(diverged)}. Try a lower `--learning-rate`, and {tighter}."
    for cell, record in cells.items():
        if _verdict(record) == "explodes":
            also = " and `--init orthogonal`" if init == "default" and takes(record, "orthogonal") else ""
            yield (
                f"The gradient of {cell} explodes: it grows by {record['after']['state']['log10'][-1]:.1f} "
                f"orders of magnitude across {span(record, record['length'])}. Try {tighter}{also}."
            )


def _needed(record: Record) -> int | None:
    """The fewest steps from which on the error is that of the whole window."""
    if not record["ablation"]:
        return None
    kept, error = record["ablation"]["kept"], np.array(record["ablation"]["error"])
    worse = np.flatnonzero(error > error[-1] + SAME * abs(error[-1]))
    return int(kept[worse[-1] + 1] if len(worse) else kept[0])


def _window(cell: str, record: Record, needed: int | None, beaten_by: str | None) -> Iterator[str]:
    if needed is None or record["length_flag"] is None:
        return
    length = record["length"]
    error = dict(zip(record["ablation"]["kept"], record["ablation"]["error"], strict=True))
    whole = _full_error(record)
    # A shorter window must still hold the input that moves the model most.
    _, lag = _peak(record) or ("", 0)
    enough = min(k for k in error if k >= needed and k > lag)
    most = max((k for k in error if k <= 0.75 * length + 1 and k < length), default=None)
    if enough <= 0.6 * length and beaten_by:
        yield (
            f"{cell} uses only the last {part_of_window(record, enough)}, but {beaten_by} "
            f"did better, so it may have missed something. Keep `{record['length_flag']}` as it is."
        )
    elif enough <= 0.6 * length:
        yield (
            f"For {cell}, the last {span(record, enough)} are as good as all {span(record, length)} "
            f"({record['error_name']} {error[enough]:.4g} against {whole:.4g}). "
            f"Try {length_flag(record, enough)}, which is {enough / length:.0%} of the work."
        )
    elif most is not None and error[most] > whole + STILL_FALLING * abs(whole):
        yield (
            f"{cell} needs the whole window: without the oldest {span(record, length - most)} its "
            f"{record['error_name']} rises from {whole:.4g} to {error[most]:.4g}. Do not shorten it. If "
            f"older inputs should matter too, try {length_flag(record, 2 * length)}."
        )


def _vanishing(cell: str, cells: Mapping[str, Record], furthest: int, init: str) -> Iterator[str]:
    record = cells[cell]
    # Where the state keeps its gradient, the memory is there and the loss merely has no use for it.
    lost_at_input = furthest != reach(sizes(record["loss"]["log10"]))
    if furthest + 1 > record["length"] / 2 or not (_verdict(record) == "vanishes" or lost_at_input):
        return
    finding = (
        f"The gradient of {cell} dies long before the window ends: it is under 1% of its peak beyond "
        f"{part_of_window(record, furthest)}"
    )
    gated = [name for name, other in cells.items() if takes(other, "chrono")]
    if init == "chrono" and cell in gated:
        yield f"{finding}. It did so from a start with long memory, so it found no use for older inputs."
    elif init == "chrono" and gated:
        yield f"{finding}. It still did best against gated cells that started with long memory."
    else:
        remedy = "`--init chrono`" if gated else "`--cells gru,lstm --init chrono`"
        starts = "starts" if cell in gated else "starts the gated cells"
        yield f"{finding}. If older inputs should matter, try {remedy}, which {starts} with long memory."


def _truncation(cell: str, record: Record, furthest: int, truncate: int | None) -> Iterator[str]:
    if truncate is not None and furthest > truncate:
        yield (
            f"The gradient of {cell} reaches back {span(record, furthest)}, but training cut it every "
            f"{span(record, truncate)}. Try `--truncate {max(2 * truncate, furthest + 1)}`."
        )


def _all_is_well(
    cell: str, record: Record, furthest: int | None, needed: int | None, beaten_by: str | None
) -> str:
    if furthest is None:
        return f"No gradient reaches the first recurrent layer of {cell} on the cases that were measured."
    finding = (
        f"Nothing is wrong with the gradient: that of {cell} reaches back {part_of_window(record, furthest)} "
        "and does not explode"
    )
    if beaten_by:
        return f"{finding}. That {beaten_by} did better has another cause."
    if needed is None:
        return f"{finding}."
    return f"{finding}, and its error is settled by the last {span(record, needed)}."


def _peak(record: Record) -> tuple[str, int] | None:
    """The input with the largest gradient, and the last lag of its column in the heat map."""
    curves = {name: sizes(curve) for name, curve in record["inputs"].items()}
    name = max(curves, key=lambda name: curves[name].max(), default=None)
    if name is None or not np.isfinite(curves[name].max()):
        return None
    lags = input_lags(record)
    return name, min(lags[int(curves[name].argmax())] + lags.step, record["length"]) - 1


def _strongest_input(cell: str, record: Record) -> Iterator[str]:
    name, lag = _peak(record) or ("", 0)
    if lag >= max(input_lags(record).step, 0.1 * record["length"]) and record["length_flag"]:
        yield (
            f"{cell} depends most on {name}, {span(record, lag)} before the last input. Keep "
            f"`{record['length_flag']}` above that."
        )
