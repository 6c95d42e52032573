"""A note is a sentence that records what was dropped, filled or guessed."""

from backthrough.wording import listed, quoted


class Repair(str):
    """This note is on a fault in the file itself, so `read_table` also gives it as a warning."""


def by_column(counts: dict[str, int]) -> str:
    """List counts with their columns: 3 in 'rain', 1 in 'flow'."""
    return listed(f"{count:,} in {quoted(name)}" for name, count in counts.items())
