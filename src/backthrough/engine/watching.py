"""Lets gradient flow run a thread's scans itself, step by step."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor


class FlatScan(NamedTuple):
    """The arguments of a scan, checked, with the tensors taken out of their tuples and dicts."""

    step: Callable[
        [Sequence[Tensor], Sequence[Any]], tuple[list[Any], list[Tensor]]
    ]  # (xs, states) -> (states, ys)
    states: list[Any]
    keys: list[str]  # of the states, if each has one
    xs: list[Tensor]
    steps: int
    reverse: bool
    lengths: Tensor | None
    name: str = "scan"
    in_turn: bool = True  # A loop's counter only picks each next row of the inputs.


# It returns the last states and the stacked outputs, or None to let the scan run as usual.
Watcher = Callable[[FlatScan], tuple[list[Any], list[Tensor]] | None]


class _Current(threading.local):
    def __init__(self) -> None:
        self.watcher: Watcher | None = None


_current = _Current()


@contextmanager
def watch_scans(watcher: Watcher | None) -> Iterator[None]:
    """Hand this thread's scans to `watcher`, or with None to nobody."""
    before, _current.watcher = _current.watcher, watcher
    try:
        yield
    finally:
        _current.watcher = before


def watcher() -> Watcher | None:
    """Return whoever now watches this thread's scans."""
    return _current.watcher
