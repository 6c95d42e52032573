"""Tell a step's changes to a container from those of other threads, which must not be undone.

Python lets another thread in while this one is inside PyTorch, and the user's code never runs there. So what changes
during such a call, or before or after the step, is not the step's work.
"""

import gc
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import is_
from typing import Any

from backthrough.loops.symbolic.holders import MISSING, Holder, Whole

_NOTHING = nullcontext()


class Bystanders:
    """What other threads have changed becomes part of what a holder had `before`, and its path is `noted`."""

    def __init__(self) -> None:
        self.are_about = threading.active_count() > 1
        self.noted: list[str] = []
        self._last: dict[Holder, dict[Any, Any]] = {}
        self._containers: list[Any] = []
        self._items: list[Any] | None = None  # These are those of all the containers, at the last look.
        self._is_own = False

    def watch(self, holder: Holder, container: Any) -> None:
        if self.are_about:
            self._last[holder], self._items = holder.before, None
            self._containers.append(container)

    def begin_own(self) -> None:
        self.look()
        self._is_own = True

    def end_own(self) -> None:
        self.look()
        self._is_own = False

    def aside(self) -> AbstractContextManager[None]:
        """Do work within the step that changes no container."""
        return self._aside() if self.are_about and self._is_own else _NOTHING

    @contextmanager
    def _aside(self) -> Iterator[None]:
        self.end_own()
        try:
            yield
        finally:
            self.begin_own()

    def look(self) -> None:
        if not self.are_about:
            return
        items, self._items = self._items, gc.get_referents(*self._containers)
        if items is not None and len(items) == len(self._items) and all(map(is_, items, self._items)):
            return
        for holder, last in self._last.items():
            now = self._last[holder] = holder.read()
            if not self._is_own and not _are_same(last, now):
                self.noted.append(holder.path)
                _adopt(holder, last, now)
                self._last[holder] = holder.read() if isinstance(holder.target, Whole) else now


def _are_same(a: dict[Any, Any], b: dict[Any, Any]) -> bool:
    return [*a] == [*b] and all(map(is_, a.values(), b.values()))


def _adopt(holder: Holder, last: dict[Any, Any], now: dict[Any, Any]) -> None:
    """Make the change from `last` to `now` in what the holder will put back."""
    if isinstance(holder.target, Whole):
        holder.target.first = holder.target.get()
    elif _are_same(holder.before, last):
        holder.before = now
    elif type(holder.target) is list and len(last) != len(now):
        # Each item's count tells what came and what went, as the step has moved or replaced some too.
        more = Counter(map(id, now.values()))
        more.subtract(map(id, last.values()))
        kept, added = [], []
        for item in holder.before.values():
            kept += [item] * (more[id(item)] >= 0)
            more[id(item)] += more[id(item)] < 0
        for item in reversed(now.values()):
            added += [item] * (more[id(item)] > 0)
            more[id(item)] -= 1
        holder.before = dict(enumerate([*kept, *reversed(added)]))
    else:
        changed = {
            key: now.get(key, MISSING)
            for key in last | now
            if last.get(key, MISSING) is not now.get(key, MISSING)
        }
        holder.before = {
            key: value for key, value in (holder.before | changed).items() if value is not MISSING
        }
