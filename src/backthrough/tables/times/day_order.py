"""The other dates of a column settle whether 03/04/24 is in March or April."""

import numpy as np

from backthrough.errors import InputError
from backthrough.tables.columns import Integers
from backthrough.tables.times.coordinates import NO_TIME
from backthrough.tables.times.hints import ORDERS


def settle_order(
    readings: dict[str, Integers], usual: str | None, example: str, dotted: bool, notes: list[str]
) -> str | None:
    """Choose the order that gives real dates, then the one that spaces them evenly; None if all agree."""
    failures = {order: np.count_nonzero(wall == NO_TIME) for order, wall in readings.items()}
    possible = [order for order in ORDERS if failures[order] == min(failures.values())]
    if 2 * failures[possible[0]] > len(readings[ORDERS[0]]):
        return possible[0]  # hardly dates at all, which the caller will find
    if usual in possible:
        return usual
    if len(possible) == 1:
        notes.append(f"Read dates such as {example} as {possible[0]}.")
        return possible[0]
    gaps = {order: np.diff(np.sort(readings[order][readings[order] != NO_TIME])) for order in possible}
    gaps = {order: gap[gap > 0] for order, gap in gaps.items()}
    # The share of the span that the usual step would cover: 1 if no time is left out.
    evenness = {order: np.median(gap) / gap.mean() if len(gap) else 1.0 for order, gap in gaps.items()}
    if possible[-1] == "year-first" and all(gaps["year-first"].sum() > gaps[o].sum() for o in possible[:-1]):
        possible.pop()  # it turns the days of 31/01/24 into years
    order, *rivals = sorted(possible, key=lambda order: -min(evenness[order], 0.9))
    rivals = [rival for rival in rivals if (readings[rival] != readings[order]).any()]
    if not rivals:
        return order if len(possible) == 1 else None
    if evenness[order] >= 0.6 and evenness[rivals[0]] < min(evenness[order], 1) / 2:
        reason = "as only then are the times evenly spaced"
    elif dotted and "day-first" in possible:
        order, reason = "day-first", "as is usual with dots"
    else:
        raise InputError(
            f"The date {example} could be {order} or {rivals[0]}, and no other date settles it. "
            f"Add --dates {order} or --dates {rivals[0]}."
        )
    notes.append(f"Took {example} as {order}, {reason}; --dates says otherwise.")
    return order
