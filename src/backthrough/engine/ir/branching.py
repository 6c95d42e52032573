"""A program that runs up a DAG meets a node's children in one of two ways.

With *places*, its inputs are x and then each place's states, and its outputs are the node's states.

With *messages*, it holds two steps side by side. From the inputs, x and one child's states, come the last outputs,
which are that child's messages. From x and the constants, which are the messages' sums over all children, come the
first outputs, the node's states.
"""

from dataclasses import replace
from typing import NamedTuple

from backthrough.engine.ir.graph import Program, Signature
from backthrough.engine.ir.specialise import with_zero_inputs


class Branching(NamedTuple):
    states: tuple[int, ...]  # These are widths, as the messages are.
    arity: int | None  # It is None if there are messages.
    messages: tuple[int, ...] = ()

    @staticmethod
    def of(program: Program) -> "Branching":
        inputs, messages, _ = program.signature
        if messages:
            return Branching(inputs[1:], None, messages)
        return Branching(program.output_widths, (len(inputs) - 1) // len(program.outputs))

    def signature(self, input_size: int) -> Signature:
        return Signature((input_size, *self.states * (self.arity or 1)), self.messages)


def steps_of(program: Program, inner_inputs: bool) -> list[Program]:
    """Return the steps at a leaf, at any other node and, if there are messages, at an edge.

    Each has x as its first input, and a graph of its own. Without `inner_inputs`, only a leaf has an x.
    """
    node, edges = program, []
    if program.constants:
        count = len(program.inputs) - 1
        inputs = program.inputs[0], *program.constants
        node = replace(program, inputs=inputs, constants=(), outputs=program.outputs[:count])
        edges = [replace(program, constants=(), outputs=program.outputs[count:])]
    leaf = with_zero_inputs(node, range(1, len(node.inputs)))
    return [leaf, *(with_zero_inputs(step, () if inner_inputs else (0,)) for step in (node, *edges))]
