"""A trial stages a call: it fixes how threads divide the work, has them take turns, and spoils all fresh memory.

A race shows only by luck. Parts that are done in turn, first to last and last to first, show it every time.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

from backthrough.engine.backend import Way
from backthrough.engine.cpu.codegen.team import Order

THREADS = 3


class Staging(NamedTuple):
    workers: int  # So many threads take rows of their own. One alone leads a crew, if its code has one.
    order: Order


current: ContextVar[Staging | None] = ContextVar("staging", default=None)


@contextmanager
def staged(workers: int, order: Order = Order.FIRST_TO_LAST) -> Iterator[None]:
    token = current.set(Staging(workers, order))
    try:
        yield
    finally:
        current.reset(token)


def ways(together: int, other: int) -> list[list[Way]]:
    """Run `together` workers in both orders, and then the `other` number of them."""
    orders = Order.FIRST_TO_LAST, Order.LAST_TO_FIRST
    return [[partial(staged, together, order) for order in orders], [partial(staged, other)]]
