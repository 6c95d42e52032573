"""Every note and message words its counts, names and lists with these."""

from collections.abc import Iterable


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """Write a count with its noun: '1 row', '1,200 rows'."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def span(amount: float, unit: str) -> str:
    """Write a length of time in the data's own unit: '30 h', '1 step'."""
    return f"{amount:.10g} {unit.removesuffix('s') if amount == 1 and len(unit) > 1 else unit}"


def quoted(value: object, limit: int = 60) -> str:
    """Quote a user's name or cell on one line, cut short and with control characters escaped."""
    text = str(value)
    return repr(text if len(text) <= limit else text[: limit - 3] + "...")


def is_plain(name: str) -> bool:
    """Say whether a user's name can stand in a short sentence as it is."""
    return 0 < len(name.split()) <= 3 and len(name) <= 40 and name.isprintable() and "`" not in name


def listed(items: Iterable[str], limit: int = 8) -> str:
    """Join the first items and count the rest: 'a, b, c and 5 more'."""
    every = list(items)
    more = f" and {len(every) - limit:,} more" if len(every) > limit else ""
    return ", ".join(every[:limit]) + more


class Sentence(str):
    """A sentence that knows the names of the figures that it was computed from. The report links to them."""

    figures: tuple[str, ...]

    def __new__(cls, text: str, *figures: str) -> "Sentence":
        sentence = super().__new__(cls, text)
        sentence.figures = figures
        return sentence
