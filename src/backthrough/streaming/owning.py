"""Trace a step into a program that has its own copy of the weights, and needs nothing else."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import assert_never

import numpy as np
import torch
from torch import Tensor

from backthrough.engine.cpu.live import Floats
from backthrough.engine.ir.graph import Graph, Node, Program, needed
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import (
    Block,
    Const,
    Gather,
    Largest,
    Pointwise,
    Product,
    Row,
    Scatter,
    Unit,
)
from backthrough.engine.tracing.calls import Varies
from backthrough.engine.tracing.lower import lower
from backthrough.engine.tracing.operands import Batching
from backthrough.engine.tracing.record import StandIn, record
from backthrough.engine.tracing.views import AcrossBatch


def owning_program(
    step: Callable[..., Sequence[Tensor]], x: Tensor, states: Sequence[Tensor] = ()
) -> tuple[Program, list[Floats]]:
    """`step(x, *states)` returns (*new states, y), each with a row for every stream.

    Each block of the program is a whole weight: a matrix (in, out), or a row. A product has at most one bias.
    Raises `AcrossBatch` unless the streams are independent and alike.
    """
    # As x counts as a state, no work on it is left to PyTorch.
    rows = [StandIn(tuple(each.shape), x.dtype, Varies.WITH_STATE) for each in (x, *states)]
    recording, _ = record(step, rows, tensors := list[Tensor](), device=x.device, closed=False)
    batching = Batching(len(x), 0 if len(x) > 1 else None, strict=True, checks=True)
    program, prologue = lower(recording, (1, 0, len(states)), batching)
    _, constants, weights = prologue.arguments(tensors, [x[None]], 1, False, x.device)
    if not all(torch.equal(each, each[:1].expand_as(each)) for each in constants):
        raise AcrossBatch
    return _Owner(_nan_on_failure(program), weights, [each[0] for each in constants]).owning()


def _nan_on_failure(program: Program) -> Program:
    """A device cannot raise. So where PyTorch would, as for an index past its table, the step's output is NaN."""
    (y, *failures), graph = program.outputs, program.graph
    for counts in failures:
        total = graph.scatter(1, [(counts, Nest.of(0, [(counts.width, 0)]))])
        y = graph.gather(total, Nest.of(0, [(y.width, 0)])).select(math.nan, y)
    return replace(program, outputs=(y,))


class _Owner:
    """This copies a program without its unread states, and makes one product of those with the same operands."""

    def __init__(self, program: Program, weights: Sequence[Tensor], constants: Sequence[Tensor]) -> None:
        self.program, self.graph = program, Graph()
        self.given = [each.reshape(shape) for each, shape in zip(weights, program.weight_shapes, strict=True)]
        self.constants = dict(zip(program.constants, constants, strict=True))
        self.weights: list[Floats] = []
        self.numbers: dict[Hashable, int] = {}

    def owning(self) -> tuple[Program, list[Floats]]:
        program, graph = self.program, self.graph
        successors, roots = dict(zip(program.states, program.new_states, strict=True)), list(program.outputs)
        for root in roots:  # The list grows as it is read.
            roots += {successors[node] for node in needed([root]) if node in successors} - set(roots)
        nodes = needed([*program.inputs, *roots])
        states = [state for state in program.states if state in set(nodes)]
        new = {state: graph.node(Row(f"state{k}"), state.width) for k, state in enumerate(states)}
        siblings = defaultdict[tuple[Node, ...], list[Node]](list)
        for node in nodes:
            if isinstance(node.op, Product):
                siblings[node.args].append(node)
        for node in (node for node in nodes if node not in new):
            args = [new[arg] for arg in node.args]
            match node.op:
                case Row() if node in self.constants:
                    new[node] = graph.node(Unit(self._block(self.constants[node][None])), node.width)
                case Unit(block):
                    new[node] = graph.node(Unit(self._block(self._part(block, 1, node.width))), node.width)
                case Product():
                    new |= self._together(siblings[node.args], args)
                case Gather(nest):
                    new[node] = graph.gather(args[0], nest)
                case Row() | Const() | Scatter() | Largest() | Pointwise():
                    new[node] = graph.node(node.op, node.width, tuple(args))
                case _:
                    assert_never(node.op)
        ports = program.inputs, (), states, [successors[state] for state in states], program.outputs
        inputs, constants, old, renewed, outputs = (tuple(new[node] for node in port) for port in ports)
        shapes = tuple((len(each), each.shape[1]) for each in self.weights)
        paths = ((),) * (len(states) + 1)
        return Program(
            graph, inputs, constants, old, renewed, outputs, shapes, paths, program.dtype
        ), self.weights

    def _together(self, products: list[Node], args: list[Node]) -> dict[Node, Node]:
        ops = [(node.op, node.width) for node in products if isinstance(node.op, Product)]
        matrices = [
            torch.cat([self._part(op.matrices[k], arg.width, width) for op, width in ops], 1)
            for k, arg in enumerate(args)
        ]
        sums = [sum((self._part(each, 1, n) for each in op.biases), torch.zeros(1, n)) for op, n in ops]
        biases = [torch.cat(sums, 1)] if any(op.biases for op, _ in ops) else []
        product = Product(tuple(map(self._block, matrices)), tuple(map(self._block, biases)))
        whole = self.graph.node(product, sum(width for _, width in ops), tuple(args))
        starts = np.cumsum([0] + [width for _, width in ops]).tolist()
        return {
            node: self.graph.gather(whole, Nest.run(start, node.width))
            for node, start in zip(products, starts, strict=False)
        }

    def _part(self, block: Block, inputs: int, outputs: int) -> Tensor:
        stored = self.given[block.weight][block.row :, block.column :]
        return (stored if block.transposed else stored.t())[:inputs, :outputs]

    def _block(self, matrix: Tensor) -> Block:
        values = np.array(matrix.detach().to(self.program.dtype).numpy(), order="C")
        number = self.numbers.setdefault((values.shape, values.tobytes()), len(self.weights))
        if number == len(self.weights):
            self.weights.append(values)
        return Block(number, 0, 0, transposed=True)
