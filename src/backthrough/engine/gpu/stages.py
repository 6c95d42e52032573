"""Find the part of a sweep that must go step by step. PyTorch computes the rest for all steps at once."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from backthrough.engine.gpu.units import Tiles, share_out
from backthrough.engine.ir.graph import Node, needed
from backthrough.engine.ir.operations import Largest, Pointwise, Product, Scatter

_FUSED_TILE = 1024  # A sum joins the loop only if a unit then holds no more numbers than this.


@dataclass(frozen=True, eq=False)
class Sweep:
    """A sweep goes once along time. The forward pass is one, and the backward pass is another."""

    series: frozenset[Node]  # These are given for every step.
    carried: dict[Node, Node]  # Each state becomes this node.
    results: tuple[Node, ...]  # These are wanted for every step.
    totals: tuple[Node, ...] = ()  # These are wanted as sums over time.

    @cached_property
    def nodes(self) -> list[Node]:
        return needed([*self.carried, *self.carried.values(), *self.results, *self.totals], self.series)

    def args(self, node: Node) -> tuple[Node, ...]:
        return () if node in self.series else node.args

    @cached_property
    def reads(self) -> dict[Node, set[Node]]:
        """These are the states and series on which each node depends within a step."""
        found: dict[Node, set[Node]] = {}
        for node in self.nodes:
            own = {node} if node in self.carried or node in self.series else set()
            found[node] = own.union(*(found[arg] for arg in self.args(node)))
        return found


class Loop(NamedTuple):
    """A loop is one kernel. Its states feed each other, and it computes the nodes that have tiles."""

    states: list[Node]
    tiles: Tiles
    stored: list[Node]
    summed: list[Node]
    earlier: set[Node]  # The loops before this one have stored these.


class Delay(NamedTuple):
    """A state that never feeds itself needs no loop: it is another node's value, one step late."""

    state: Node


def stages(sweep: Sweep) -> list[Loop | Delay]:
    """List the stages, each after those that it reads."""
    sources = {state: _sources(sweep, state) for state in sweep.carried}
    waiting = sorted(sweep.carried, key=lambda state: len(sources[state] | {state}))
    found: list[Loop | Delay] = []
    while waiting:
        first = waiting[0]
        circle = [state for state in waiting if state in sources[first] and first in sources[state]]
        waiting = [state for state in waiting[1:] if state not in circle]
        earlier = {node for stage in found if isinstance(stage, Loop) for node in stage.stored}
        found.append(_loop(sweep, circle, waiting, earlier) if circle else Delay(first))
    return found


def _sources(sweep: Sweep, state: Node) -> set[Node]:
    """Find the states whose earlier values reach this one."""
    found, pending = set[Node](), [state]
    while pending:
        new = (sweep.reads[sweep.carried[pending.pop()]] & sweep.carried.keys()) - found
        found |= new
        pending += new
    return found


def _loop(sweep: Sweep, states: list[Node], later: list[Node], earlier: set[Node]) -> Loop:
    def leading_to(roots: Iterable[Node]) -> list[Node]:
        return [node for node in needed(roots, sweep.series) if not sweep.reads[node].isdisjoint(states)]

    def widest(tiles: Tiles) -> int:
        return max(tile.size // len(tile) for tile in tiles.values())

    carried = {state: sweep.carried[state] for state in states}
    tiles = share_out(leading_to(carried.values()), carried)
    # What is read off a large state is computed while that is on the chip.
    for node in leading_to(sweep.nodes):
        wanted = isinstance(node.op, Pointwise) and node in sweep.results + sweep.totals
        widths = (arg.width for arg in node.args if not sweep.reads[arg].isdisjoint(states))
        shrinks = isinstance(node.op, Scatter | Largest) and all(width > node.width for width in widths)
        if node not in tiles and (wanted or shrinks) and sweep.reads[node].isdisjoint(later):
            nodes = leading_to([*tiles, node])
            if not any(isinstance(each.op, Product) and each not in tiles for each in nodes):
                more = share_out(nodes, carried)
                tiles = more if widest(more) <= max(_FUSED_TILE, widest(tiles)) else tiles

    read = {arg for node in sweep.nodes if node not in tiles for arg in sweep.args(node)}
    read.update(sweep.results, (new for state, new in sweep.carried.items() if state not in carried))
    return Loop(
        states, tiles, [n for n in tiles if n in read], [n for n in tiles if n in sweep.totals], earlier
    )
