"""Which calls feed which, read off the model's graph, and which of them form a loop through time."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from backthrough.errors import InputError
from backthrough.flow.calls import Call, describe


@dataclass(frozen=True)
class Passage:
    """A layer's way through one sequence: a single call, or a loop of calls that each go on from the last."""

    name: str
    calls: list[int]  # their places among all calls


class Wiring:
    """A set of calls is held as the bits of an integer, since a loop has thousands with long ancestries."""

    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls
        self._reached: dict[Any, int] = {
            get_gradient_edge(leaf).node: 1 << index
            for index, call in enumerate(calls)
            for leaf in (call.output, call.final)
        }
        self._ancestors: list[int] = []
        for call in calls:
            self._ancestors.append(self._upstream(call.x) | self._upstream(call.initial))
        self.passages = self._find_passages()

    def sources(self, *tensors: Tensor) -> list[int]:
        """List the calls whose results reach these tensors without passing another call."""
        return _members(_union(map(self._direct, tensors)))

    def between(self, first: int, last: int) -> list[int]:
        """List the calls that lie on a path from one call to another, with both ends."""
        inner = _members(self._ancestors[last] >> first << first)
        return sorted({first, last, *(index for index in inner if self._ancestors[index] >> first & 1)})

    def _direct(self, tensor: Tensor) -> int:
        if not tensor.requires_grad:
            return 0
        root = get_gradient_edge(tensor).node
        pending = [root]
        while pending:
            node = pending.pop()
            if node in self._reached:
                continue
            parents = [parent for parent, _ in node.next_functions if parent is not None]
            if unseen := [parent for parent in parents if parent not in self._reached]:
                pending += [node, *unseen]
            else:
                self._reached[node] = _union(self._reached[parent] for parent in parents)
        return self._reached[root]

    def _upstream(self, tensor: Tensor) -> int:
        return _union(self._ancestors[index] | 1 << index for index in self.sources(tensor))

    def _find_passages(self) -> list[Passage]:
        chains: list[list[int]] = []
        for index in range(len(self.calls)):
            chain = next((chain for chain in reversed(chains) if self._continues(index, chain[-1])), None)
            if chain is None:
                chains.append([index])
            else:
                chain.append(index)
        groups = []
        for chain in chains:
            # Two calls on whole sequences are an encoder and a decoder with shared weights, and no loop.
            is_pair = len(chain) == 2 and all(len(self.calls[index].x) > 1 for index in chain)
            groups += [[index] for index in chain] if is_pair else [chain]
        self._refuse_lone_steps(groups)
        passages, counts = [], Counter[str]()
        for group in sorted(groups):
            name = self.calls[group[0]].name
            counts[name] += 1
            passages.append(Passage(name if counts[name] == 1 else f"{name}#{counts[name]}", group))
        return passages

    def _continues(self, index: int, earlier: int) -> bool:
        call, before = self.calls[index], self.calls[earlier]
        if call.name != before.name or call.directions > 1:
            return False
        if call.scan is not None:
            return True
        # A single step may get its past through its input alone. A sequence that does so is a new pass.
        past = self._ancestors[index] if len(call.x) == 1 else self._upstream(call.initial)
        if not past >> earlier & 1:
            return False
        if call.final.shape == before.final.shape:
            return all(bool((each.lengths == len(each.x)).all()) for each in (call, before))
        if len(call.x) == len(before.x) == 1:
            raise InputError(
                f"{describe(call.name)} is called one step at a time on a batch that changes its size, so its "
                "sequences cannot be followed. Measure it on sequences of one length."
            )
        return False

    def _refuse_lone_steps(self, groups: list[list[int]]) -> None:
        lone = [self.calls[group[0]] for group in groups if len(group) == 1]
        for name, count in Counter(call.name for call in lone if len(call.x) == 1).items():
            if count > 2:
                raise InputError(
                    f"{describe(name)} is called one step at a time, but {count} of its calls form no loop "
                    "that a gradient can follow. Is its state detached, or not passed on?"
                )


def _union(sets: Iterable[int]) -> int:
    union = 0
    for bits in sets:
        union |= bits
    return union


def _members(bits: int) -> list[int]:
    members = []
    while bits:
        members.append(bits.bit_length() - 1)
        bits ^= 1 << members[-1]
    return members[::-1]
