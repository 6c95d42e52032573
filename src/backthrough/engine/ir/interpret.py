"""Run a program in PyTorch. Second derivatives come from here, as the kernels give only the first."""

from collections.abc import Sequence
from typing import assert_never

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Node, Program, needed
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


def interpret(
    program: Program, weights: Sequence[Tensor], arguments: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """Take one step on (*inputs, *constants, *states), and return the new states and the outputs."""
    rows = dict(zip(program.signature.names, arguments, strict=True))
    batch = arguments[0].shape[0]
    known: dict[Node, Tensor] = {}

    def matrix(block: Block, fan_in: int, fan_out: int) -> Tensor:
        whole = weights[block.weight].reshape(program.weight_shapes[block.weight])
        stored = whole[block.row :, block.column :]
        return (stored if block.transposed else stored.t())[:fan_in, :fan_out]

    def columns(nest: Nest) -> Tensor:
        return torch.from_numpy(nest.columns()).to(arguments[0].device)

    def evaluate(node: Node, args: list[Tensor]) -> Tensor:
        match node.op:
            case Row(tensor):
                return rows[tensor]
            case Unit(block):
                return matrix(block, 1, node.width).expand(batch, -1)
            case Const(value):
                return arguments[0].new_full((batch, node.width), value)
            case Gather(nest):
                return args[0].index_select(1, columns(nest))
            case Scatter(nests):
                places = torch.cat([columns(nest) for nest in nests])
                return args[0].new_zeros(batch, node.width).index_add(1, places, torch.cat(args, 1))
            case Largest(nest):
                return args[0][:, columns(nest).argsort().view(node.width, -1)].amax(-1)
            case Product(matrices, biases):
                terms = [x @ matrix(m, x.shape[1], node.width) for x, m in zip(args, matrices, strict=True)]
                return sum(terms[1:] + [matrix(bias, 1, node.width) for bias in biases], terms[0])
            case Pointwise():
                return node.op.value.evaluate(*args)
            case _:
                assert_never(node.op)

    for node in needed(program.results):
        known[node] = evaluate(node, [known[arg] for arg in node.args])
    return [known[node] for node in program.new_states], [known[node] for node in program.outputs]
