"""From the measurements of a comparison to the flag that is worth trying next.

How far back a cell looks is what the ablation shows. The gradient only explains why it looks no further. The
two lead to one piece of advice on memory, so a shorter window and a longer memory are never both advised.
"""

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
    used_by,
)
from backthrough.flow.watch import Record

STILL_FALLING = 0.03  # the least gain from the oldest quarter of the window that argues for a longer one
WORTH_SHORTENING = 0.6  # of the window
STANDS_OUT = 1.5  # An input stands out with this many times an even share of the gradient.


def advise(
    records: Mapping[str, Record | None],
    *,
    best: str | None = None,
    init: str = "default",
    clip: float = 1.0,
    truncate: int | None = None,
    diverged: Sequence[str] = (),
    beaten_by: str | None = None,
    learned: bool = True,
) -> list[str]:
    """Say what to change.

    `best` is the cell that did best on validation data, and `beaten_by` a baseline that the tests found better.
    Unless some model has `learned`, what the cell looks at means nothing, and is not told.
    """
    cells = measured(records)
    sentences = list(_stability(cells, diverged, init, clip))
    if not cells:
        return sentences
    best = best if best in cells else min(cells, key=lambda cell: _full_error(cells[cell]))
    record = cells[best]
    if (furthest := reach_of(record)) is None:
        return [*sentences, f"No gradient reaches the first recurrent layer of {best} on the measured cases."]
    cut = _truncation(best, record, furthest, truncate)
    dying = _vanishing(best, cells, furthest, init, learned)
    if not learned:
        return [*sentences, *filter(None, [cut or dying])]
    remedy = cut or _window(record, beaten_by, dying) or dying
    if not (remedy or sentences):
        remedy = "Nothing in its gradient calls for a change."
    return [*sentences, f"{_looks_back(best, record, furthest)} {remedy}".rstrip(), *_inputs(best, record)]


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


def _errors(record: Record) -> dict[int, float]:
    """Give the validation error for each number of last steps that the model was given."""
    return dict(zip(record["ablation"]["kept"], record["ablation"]["error"], strict=True))


def _looks_back(cell: str, record: Record, furthest: int) -> str:
    if (used := used_by(record)) is None:
        return f"The gradient of {cell} reaches back {part_of_window(record, furthest)}."
    errors, name = _errors(record), f"validation {record['error_name']}"
    whole = max(errors)
    if used < whole:
        return (
            f"{cell} looks back {span(record, used)}: given no more, its {name} is {errors[used]:.4g}, against "
            f"{errors[whole]:.4g} with all {span(record, whole)}."
        )
    if (most := _most(record)) is None:
        return f"{cell} looks back over all {span(record, whole)}."
    return (
        f"{cell} looks back over all {span(record, whole)}: its {name} is {errors[whole]:.4g}, against "
        f"{errors[most]:.4g} with only the last {span(record, most)}."
    )


def _most(record: Record) -> int | None:
    """Find the measured length that leaves out about the oldest quarter of the window."""
    length = record["length"]
    return max((k for k in _errors(record) if k <= 0.75 * length + 1 and k < length), default=None)


def _window(record: Record, beaten_by: str | None, dying: str) -> str:
    """Advise on the window's length. A baseline that reads the whole window and wins forbids a shorter one."""
    if (used := used_by(record)) is None or record["length_flag"] is None:
        return ""
    length, whole = record["length"], _full_error(record)
    # A shorter window must still hold the input that moves the model most.
    enough = min(k for k in _errors(record) if k >= used and k > _peak_lag(record))
    if enough <= WORTH_SHORTENING * length:
        if beaten_by:
            return (
                f"As {beaten_by} is detectably better, it may have missed something, so keep "
                f"`{record['length_flag']}` as it is. {dying}"
            )
        return f"Try {length_flag(record, enough)}, which is {enough / length:.0%} of the work."
    if (most := _most(record)) and _errors(record)[most] > whole + STILL_FALLING * abs(whole):
        return f"Still older inputs may help too: try {length_flag(record, 2 * length)}."
    return ""


def _vanishing(cell: str, cells: Mapping[str, Record], furthest: int, init: str, learned: bool) -> str:
    record = cells[cell]
    # Where the state keeps its gradient, the memory is there and the loss merely has no use for it.
    lost_at_input = furthest != reach(sizes(record["loss"]["log10"]))
    if furthest + 1 > record["length"] / 2 or not (_verdict(record) == "vanishes" or lost_at_input):
        return ""
    finding = f"The gradient of {cell} dies beyond {span(record, furthest)}"
    if learned and (used_by(record) or 0) > furthest + 1:
        finding = (
            f"Little of that passes through the cell, whose gradient dies beyond {span(record, furthest)}"
        )
    gated = [name for name, other in cells.items() if takes(other, "chrono")]
    if init == "chrono" and cell in gated:
        return f"{finding}, though it started with long memory, so it found no use for older inputs."
    if init == "chrono" and gated:
        return f"{finding}. It still did best against gated cells that started with long memory."
    remedy = "`--init chrono`" if gated else "`--cells gru,lstm --init chrono`"
    starts = "starts" if cell in gated else "starts the gated cells"
    return f"{finding}. If older inputs should matter, try {remedy}, which {starts} with long memory."


def _truncation(cell: str, record: Record, furthest: int, truncate: int | None) -> str:
    if truncate is None or furthest <= truncate:
        return ""
    return (
        f"Training cut the gradient of {cell} every {span(record, truncate)}, short of where it reaches. "
        f"Try `--truncate {max(2 * truncate, furthest + 1)}`."
    )


def _peak_lag(record: Record, name: str | None = None) -> int:
    """Find the last lag of the heat map's column in which one input, or else any, has its largest gradient."""
    curves = [sizes(curve) for each, curve in record["inputs"].items() if name in (each, None)]
    if not curves or not np.isfinite(largest := np.max(curves, axis=0)).any():
        return 0
    lags = input_lags(record)
    return int(min(lags[int(largest.argmax())] + lags.step, record["length"])) - 1


def _inputs(cell: str, record: Record) -> Iterator[str]:
    """Name the inputs that have most of the gradient, summed over lags."""
    curves = {name: sizes(curve) for name, curve in record["inputs"].items()}
    peak = max((curve.max() for curve in curves.values()), default=-np.inf)
    if len(curves) < 2 or not np.isfinite(peak):
        return
    totals = {name: float((10 ** (curve - peak)).sum()) for name, curve in curves.items()}
    shares = {name: total / sum(totals.values()) for name, total in totals.items()}
    first, *rest = sorted(shares, key=lambda name: -shares[name])
    if shares[first] < STANDS_OUT / len(shares):
        yield f"No input stands out: the recurrent layer of {cell} is about as sensitive to all {len(shares)}."
        return
    lag = _peak_lag(record, first)
    when = f", above all {span(record, lag)} before the last input" if lag >= input_lags(record).step else ""
    then = " and ".join(f"{name} ({shares[name]:.0%})" for name in rest[:2] if shares[name] > 1 / len(shares))
    yield (
        f"The recurrent layer of {cell} is most sensitive to {first} ({shares[first]:.0%} of the gradient at its "
        f"inputs){when}{f', and then to {then}' if then else ''}. What reaches the output without passing through "
        "that layer is not counted."
    )
