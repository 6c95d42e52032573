"""Compile a model's step into a program for one stream, which owns its weights."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import assert_never

import numpy as np
import torch
from torch import Tensor

from backthrough.engine.cpu.live import Floats
from backthrough.engine.ir.graph import Graph, Node, Program, Unsupported, needed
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
from backthrough.streaming.model import Model, Refusal
from backthrough.streaming.outline import Outline
from backthrough.streaming.stepping import Inners, take_step
from backthrough.streaming.tracks import Memory


@dataclass(frozen=True)
class Compiled:
    """The program has one input, one output, and states that start as zeros.

    Each block in it is a whole weight: a matrix (in, out), or a row. A product has at most one bias.
    """

    program: Program
    weights: list[Floats]
    frame: tuple[int, ...]
    output: tuple[int, ...]
    batched: bool  # The first axis of both counts independent streams, and the program is that of one.
    time: int  # the axis of time in the model's input
    output_time: int

    def shapes(self, streams: int) -> list[tuple[int, ...]]:
        """Give the shapes of a frame and of its output. Without a batch, several streams get an axis in front."""
        shapes = [self.frame, self.output]
        return (
            [(streams, *shape[self.batched :]) for shape in shapes] if self.batched or streams > 1 else shapes
        )

    def times(self, streams: int) -> list[int]:
        """Give the axes of time in a block of frames and in its output."""
        return [axis + (streams > 1 and not self.batched) for axis in (self.time, self.output_time)]

    @property
    def streams(self) -> int:
        return self.frame[0] if self.batched else 1


@torch.no_grad()
def compiled(model: Model, outline: Outline) -> Compiled:
    frame, inners = model.example.select(model.time, 0), Inners()
    output = take_step(outline, frame, Memory(1), inners)
    if output.dtype not in (torch.float32, torch.bool):
        raise Refusal(f"returns {output.dtype}", "A stream computes in float32.")
    shapes, times = (tuple(frame.shape), tuple(output.shape)), (model.time, outline.axes[outline.output].axis)
    if frame.dim() and output.shape[:1] == frame.shape[:1] and len(frame) > 1:
        with suppress(Unsupported):
            return Compiled(*_program(outline, frame, len(frame), inners), *shapes, True, *times)
    single = frame.shape[:1] == output.shape[:1] == (1,)
    return Compiled(*_program(outline, frame, 1, inners), *shapes, single, *times)


def _program(outline: Outline, frame: Tensor, streams: int, inners: Inners) -> tuple[Program, list[Floats]]:
    """Raises `AcrossBatch` unless the streams are independent and alike."""
    take_step(outline, frame, met := Memory(streams), inners)

    def step(x: Tensor, *states: Tensor) -> list[Tensor]:
        memory = Memory(streams, rows := dict[Hashable, Tensor](zip(met.old, states, strict=True)))
        y = take_step(outline, x.view(frame.shape), memory, inners)
        return [*(rows | memory.new).values(), y.reshape(streams, -1).float()]

    shapes = [(streams, frame.numel() // streams), *(tuple(rows.shape) for rows in met.old.values())]
    # As the frame counts as a state, no work on it is left to PyTorch.
    rows, tensors = [StandIn(shape, torch.float32, Varies.WITH_STATE) for shape in shapes], list[Tensor]()
    recording, _ = record(step, rows, tensors, device=frame.device, closed=False)
    batching = Batching(streams, 0 if streams > 1 else None, strict=True, checks=True)
    program, prologue = lower(recording, (1, 0, len(met.old)), batching)
    if program.dtype is not torch.float32:
        raise Refusal(f"computes in {program.dtype}", "A stream computes in float32.")
    _, constants, weights = prologue.arguments(
        tensors, [frame.reshape(1, *shapes[0])], 1, False, frame.device
    )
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
        return Program(graph, inputs, constants, old, renewed, outputs, shapes, paths), self.weights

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
        values = np.array(matrix.detach().numpy(), np.float32, order="C")
        number = self.numbers.setdefault((values.shape, values.tobytes()), len(self.weights))
        if number == len(self.weights):
            self.weights.append(values)
        return Block(number, 0, 0, transposed=True)
