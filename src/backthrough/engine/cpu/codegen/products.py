"""Emit matrix products. A block of rows by a panel of columns is accumulated in registers.

Weights are packed panel by panel: a row of biases, then one row for each column of each operand. Weight
gradients are summed in the same layout, without the biases.
"""

from collections.abc import Sequence
from typing import NamedTuple

from backthrough.engine.cpu.codegen.builder import Code, Number, Val, Variable
from backthrough.engine.cpu.schedule import round_up

Accumulators = list[list[Variable]]


class Rows(NamedTuple):
    start: Val
    stride: int


def multiply(
    code: Code,
    count: Val,
    operands: Sequence[tuple[Rows, int]],
    packed: Val,
    biased: bool,
    into: Rows,
    width: int,
) -> None:
    """into = bias + Σ operand · matrix, on `count` rows. Each operand comes with its width."""
    shapes = tuple((rows.stride, depth) for rows, depth in operands)
    packed_rows = biased + sum(depth for _, depth in shapes)
    for column, panel in code.runs(round_up(width, code.lanes), code.target.panel):
        starts = [rows.start for rows, _ in operands]
        _multiply_panel(
            code,
            shapes,
            biased,
            panel,
            into.stride,
            count,
            packed + column * packed_rows,
            into.start + column,
            *starts,
        )


def _multiply_panel(
    code: Code, shapes: tuple[tuple[int, int], ...], biased: bool, panel: int, stride: int, *arguments: Val
) -> None:
    lanes = range(0, panel, code.lanes)
    most = code.target.rows_in_registers(len(lanes))

    def multiply_panel(code: Code, count: Val, packed: Val, into: Val, *operands: Val) -> None:
        done = Variable(code.integer(0))
        for height in [most, *(height for height in (8, 4, 2, 1) if height < most)]:
            with code.repeat(lambda: done.get() + height <= count):  # noqa: B023 (called at once)
                row = done.get()
                first = [code.load(packed + lane) if biased else code.vector(0) for lane in lanes]
                sums = [[Variable(value) for value in first] for _ in range(height)]
                weights = packed + panel * biased
                for operand, (row_stride, depth) in zip(operands, shapes, strict=True):
                    _accumulate(
                        code, sums, operand + row * row_stride, row_stride, 1, Rows(weights, panel), depth
                    )
                    weights += depth * panel
                _store(code, sums, Rows(into + row * stride, stride))
                done.set(row + height)

    code.call(("multiply", shapes, biased, panel, stride), multiply_panel, *arguments)


def add_outer(code: Code, count: Val, operand: Rows, depth: int, delta: Rows, width: int, sums: Val) -> None:
    """sums += operandᵀ · delta, over `count` rows."""

    def add_outer_block(code: Code, count: Val, operand_at: Val, delta_at: Val, into: Val) -> None:
        lanes = range(0, panel, code.lanes)
        block = [[Variable(code.vector(0)) for _ in lanes] for _ in range(height)]
        _accumulate(code, block, operand_at, 1, operand.stride, Rows(delta_at, delta.stride), count)
        for row, variables in enumerate(block):
            for lane, variable in zip(lanes, variables, strict=True):
                variable.set(variable.get() + code.load(into + (row * panel + lane)))
        _store(code, block, Rows(into, panel))

    for column, panel in code.runs(round_up(width, code.lanes), code.target.panel):
        blocks = -(-depth // code.target.rows_in_registers(panel // code.lanes))
        for row, height in code.runs(depth, -(-depth // blocks)):
            key = ("outer", height, panel, operand.stride, delta.stride)
            into = sums + (column * depth + row * panel)
            code.call(key, add_outer_block, count, operand.start + row, delta.start + column, into)


def _accumulate(
    code: Code, sums: Accumulators, left: Val, row_stride: int, depth_stride: int, right: Rows, depth: Number
) -> None:
    """sums[i][j] += Σₖ left[i, k] · right[k, j], where j counts vectors."""
    with code.loop(0, depth) as k:
        left_k, right_k = left + k * depth_stride, right.start + k * right.stride
        vectors = [code.load(right_k + j * code.lanes) for j in range(len(sums[0]))]
        for i, row in enumerate(sums):
            scalar = code.broadcast(left_k + i * row_stride)
            for total, vector in zip(row, vectors, strict=True):
                total.set(scalar * vector + total.get())


def _store(code: Code, sums: Accumulators, into: Rows) -> None:
    for i, row in enumerate(sums):
        for j, total in enumerate(row):
            code.store(into.start + (i * into.stride + j * code.lanes), total.get())
