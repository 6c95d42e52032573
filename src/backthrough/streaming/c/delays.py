"""Find the states that only shift along by a frame, which C keeps as rings so that a step moves nothing."""

from dataclasses import replace
from typing import NamedTuple

from backthrough.engine.ir.graph import Graph, Node, Program, pieces
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import Gather, Row

_SHORTEST = 64  # A state of fewer floats is shifted as quickly as a ring is turned.


class Ring(NamedTuple):
    """A ring holds the last `length` values of a node that has this width."""

    length: int
    width: int


def with_rings(program: Program) -> tuple[Program, list[Ring]]:
    """Return a program without such states. It reads `ring{k}`, oldest first, and its output k + 1 goes there."""
    found: dict[Node, tuple[Ring, Node]] = {}
    for state, new in zip(program.states, program.new_states, strict=True):
        (_, kept), *added = pieces(new)
        width = state.width - kept.width
        shifts = kept.op == Gather(Nest.run(width, kept.width)) and kept.args == (state,)
        if shifts and len(added) == 1 and state.width % width == 0 and state.width >= _SHORTEST:
            found[state] = Ring(state.width // width, width), added[0][1]
    names = {state: Row(f"ring{k}") for k, state in enumerate(found)}
    others = [k for k, state in enumerate(program.states) if state not in found]

    def make(graph: Graph, node: Node, args: list[Node]) -> Node:
        return graph.node(names.get(node, node.op), node.width, tuple(args))

    without = replace(
        program,
        states=tuple(program.states[k] for k in others),
        new_states=tuple(program.new_states[k] for k in others),
        outputs=(*program.outputs, *(node for _, node in found.values())),
    )
    return without.rebuilt(make), [ring for ring, _ in found.values()]
