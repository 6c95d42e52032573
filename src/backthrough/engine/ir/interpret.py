"""Run a program in PyTorch. Second derivatives come from here, as the kernels give only the first."""

from collections.abc import Sequence
from typing import assert_never

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Node, Program, Value, needed
from backthrough.engine.ir.operations import Block, Const, Pointwise, Product, Row, Spread, Total, Unit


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

    def evaluate(node: Node, args: list[Tensor]) -> Tensor:
        match node.op:
            case Row(tensor, start):
                return rows[tensor].narrow(1, start, node.width)
            case Unit(block):
                return matrix(block, 1, node.width).expand(batch, -1)
            case Const(value):
                return arguments[0].new_full((batch, node.width), value)
            case Total():
                return args[0].sum(1, keepdim=True)
            case Spread():
                return args[0].expand(-1, node.width)
            case Product(matrices, biases):
                terms = [x @ matrix(m, x.shape[1], node.width) for x, m in zip(args, matrices, strict=True)]
                return sum(terms[1:] + [matrix(bias, 1, node.width) for bias in biases], terms[0])
            case Pointwise():
                return node.op.value.evaluate(*args)
            case _:
                assert_never(node.op)

    for node in needed(program.results):
        known[node] = evaluate(node, [known[arg] for arg in node.args])

    def joined(values: Sequence[Value]) -> list[Tensor]:
        return [torch.cat([known[node] for node in value], 1) for value in values]

    return joined(program.new_states), joined(program.outputs)
