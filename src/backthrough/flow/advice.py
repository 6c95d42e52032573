"""From the gradients of a comparison to the flag that is worth trying next.

How far back a model looks is measured elsewhere, by its errors. The gradient only explains why a cell looks no further.
"""

from collections.abc import Iterator, Mapping, Sequence

from backthrough.flow.charts import SUMMARY
from backthrough.flow.curves import decay, reach
from backthrough.flow.records import measured, reach_of, sizes, span, takes
from backthrough.flow.watch import Record
from backthrough.wording import Sentence


def advise(
    records: Mapping[str, Record | None],
    *,
    best: str | None = None,
    init: str = "default",
    clip: float = 1.0,
    truncate: int | None = None,
    diverged: Sequence[str] = (),
    needed: int = 0,
    further: tuple[str, int] | None = None,
    enough: bool = False,
) -> list[str]:
    """Say what to change.

    `best` is the cell that did best on validation data, and was shown to use history beyond `needed` steps.
    `further` gives a model that was shown to use history that it does not, and beyond how many steps. If a shorter
    window is `enough`, no longer memory is advised.
    """
    cells = measured(records)
    sentences = list(_stability(cells, diverged, init, clip))
    if best not in cells:
        return sentences
    record = cells[best]
    if (furthest := reach_of(record)) is None:
        return [*sentences, f"No gradient reaches the first recurrent layer of {best} on the measured cases."]
    if truncate is not None and furthest > truncate:
        cut = f"Training cut the gradient of {best} short of the {span(record, furthest)} that it reaches."
        return [*sentences, Sentence(f"{cut} Try `--truncate {max(2 * truncate, furthest + 1)}`.", SUMMARY)]
    if not _dies(record, furthest):
        return sentences
    dies = f"The gradient of {best} dies beyond {span(record, furthest)}"
    # A gradient that reaches all that the other model uses is not why the cell misses some of that.
    other = further[0] if further and further[1] > furthest else None
    if needed > furthest:
        dies += ", so its recurrent layer learns little from the older history that it uses"
    elif other:
        dies += f", which is why it misses the older history that {other} uses"
    remedy = _remedy(best, cells, init, sure=bool(other) and needed <= furthest)
    return sentences if enough else [*sentences, Sentence(f"{dies}. {remedy}", SUMMARY)]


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
            yield Sentence(
                f"The gradient of {cell} explodes: it grows by {record['after']['state']['log10'][-1]:.1f} "
                f"orders of magnitude across {span(record, record['length'])}. Try {tighter}{also}.",
                SUMMARY,
            )


def _dies(record: Record, furthest: int) -> bool:
    # Where the state keeps its gradient, the memory is there and the loss merely has no use for it.
    lost_at_input = furthest != reach(sizes(record["loss"]["log10"]))
    return bool(furthest + 1 <= record["length"] / 2 and (_verdict(record) == "vanishes" or lost_at_input))


def _remedy(cell: str, cells: Mapping[str, Record], init: str, *, sure: bool) -> str:
    gated = [name for name, other in cells.items() if takes(other, "chrono")]
    if init == "chrono" and cell in gated:
        return "It started with long memory, and training did not keep that."
    if init == "chrono" and gated:
        return "It still did best against gated cells that started with long memory."
    flags = "`--init chrono`" if gated else "`--cells gru,lstm --init chrono`"
    starts = "starts" if cell in gated else "starts the gated cells"
    return (
        f"{'Try' if sure else 'If older inputs should matter, try'} {flags}, which {starts} with long memory."
    )
