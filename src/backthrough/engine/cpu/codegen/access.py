"""Vectors read from, and added into, any fixed pattern of columns."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from backthrough.engine.cpu.codegen.builder import Val


class Combination(NamedTuple):
    """A combination says how the values that meet in one column become one."""

    combine: Callable[[Val, Val], Val]
    neutral: float


def span(offsets: Sequence[int]) -> int:
    return max(offsets) - min(offsets) + 1


def is_compact(offsets: Sequence[int], lanes: int) -> bool:
    """Say whether a few whole vectors hold all of these columns, so that one shuffle can pick them."""
    return span(offsets) <= 4 * lanes


def lanes_for(count: int) -> int:
    return 1 << (count - 1).bit_length()


def read(address: Val, offsets: Sequence[int], lanes: int) -> Val:
    """Read address[offsets[k]] into lane k, and touch nothing outside their span."""
    code, low, size = address.code, min(offsets), span(offsets)
    if size == 1:
        return code.broadcast(address + low, lanes)
    if list(offsets) == list(range(low, low + size)):
        return code.load(address + low, size, lanes)
    if is_compact(offsets, code.lanes):
        return _pick(code.load(address + low, size, lanes_for(size)), [at - low for at in offsets], lanes)
    distinct = sorted(set(offsets))
    vector = code.vector(0, lanes_for(len(distinct)))
    for lane, offset in enumerate(distinct):
        vector = code.with_lane(vector, lane, address + offset)
    return _pick(vector, [distinct.index(offset) for offset in offsets], lanes)


def deposit(address: Val, offsets: Sequence[int], value: Val, how: Combination) -> None:
    """Combine lane k of `value` into address[offsets[k]]. The other lanes may hold anything."""
    code, by_offset = address.code, defaultdict[int, list[int]](list)
    for lane, offset in enumerate(offsets):
        by_offset[offset].append(lane)
    targets = sorted(by_offset)
    groups = [by_offset[target] for target in targets]
    # Each round folds the second half of every group onto its first.
    while max(map(len, groups)) > 1:
        first, second, folded = list[int | None](), list[int | None](), []
        for group in groups:
            half = -(-len(group) // 2)
            folded.append(list(range(len(first), len(first) + half)))
            first += group[:half]
            second += [*group[half:], *[None] * (len(group) % 2)]
        lanes = lanes_for(len(first))
        value = how.combine(_pick(value, first, lanes), _pick(value, second, lanes, how.neutral))
        groups = folded
    order = [lane for (lane,) in groups]
    runs = [(targets[0], order)]
    if span(targets) > len(targets):
        runs = [(target, [lane]) for target, lane in zip(targets, order, strict=True)]
    for start, picked in runs:
        count, lanes = len(picked), lanes_for(len(picked))
        before = code.load(address + start, count, lanes)
        code.store(address + start, how.combine(before, _pick(value, picked, lanes)), count)


def _pick(value: Val, picked: Sequence[int | None], lanes: int, filler: float = 0) -> Val:
    """Make a vector of the picked lanes. None picks the filler, which the spare lanes get too."""
    code, count = value.code, value.raw.type.count
    chosen = [count if lane is None else lane for lane in picked]
    return code.shuffle(value, code.vector(filler, count), chosen + [count] * (lanes - len(chosen)))
