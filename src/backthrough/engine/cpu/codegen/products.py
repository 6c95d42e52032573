"""Emit matrix products. A block of rows by a panel of columns is accumulated in registers.

Weights are packed panel by panel: a row of biases, then one row for each column of each operand. Weight
gradients are summed in the same layout, without the biases.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from backthrough.engine.cpu.codegen.builder import Code, Number, Val, Variable
from backthrough.engine.cpu.codegen.streams import Stream
from backthrough.engine.cpu.codegen.team import Share, taken_by
from backthrough.engine.cpu.schedule import round_up

Accumulators = list[list[Variable]]

_IN_FLIGHT = 8  # Two multiply-adds can start in a cycle, and each takes four.
_LONG = 256  # Rounding grows with the length of a sum, so a longer one is taken in parts.


class Rows(NamedTuple):
    start: Val
    stride: int


def panels(
    code: Code, width: int, share: Share | None, first: int = 0, backwards: Val | None = None
) -> Iterator[tuple[Number, int]]:
    """Yield the (column, width) of each panel that falls to this thread. They are numbered from `first`."""
    size = code.target.panel
    for column, panel in code.runs(width, size):
        if backwards is not None and isinstance(column, Val):
            column = backwards.select((width // size - 1) * size - column, column)
        with taken_by(share, column // size + first):
            yield column, panel


def multiply(
    code: Code,
    count: Val,
    operands: Sequence[tuple[Rows, int]],
    packed: Val,
    biased: bool,
    into: Rows,
    columns: Iterator[tuple[Number, int]],
    stream: Stream,
) -> None:
    """into = bias + Σ operand · matrix, on `count` rows. Each operand comes with its width.

    `columns` are the panels to compute.
    """
    shapes = tuple((rows.stride, depth) for rows, depth in operands)
    packed_rows = biased + sum(depth for _, depth in shapes)
    for column, width in columns:
        panel = round_up(width, code.lanes)
        starts = [rows.start for rows, _ in operands]
        _multiply_panel(
            code,
            shapes,
            biased,
            panel,
            into.stride,
            stream.after(count * column * (packed_rows - biased)),
            count,
            packed + column * packed_rows,
            into.start + column,
            *starts,
        )


def _multiply_panel(
    code: Code,
    shapes: tuple[tuple[int, int], ...],
    biased: bool,
    panel: int,
    stride: int,
    stream: Stream,
    *arguments: Val,
) -> None:
    lanes = range(0, panel, code.lanes)
    most = code.target.rows_in_registers(len(lanes))

    def fits(done: Variable, count: Val, height: int) -> Val:
        # One or two rows left over would cost a whole pass over the weights for little work.
        left = count - done.get() - height
        return left >= 0 if height <= 3 else left.equals(0) | (left >= 3)

    def multiply_panel(code: Code, ahead: Val, count: Val, packed: Val, into: Val, *operands: Val) -> None:
        done = Variable(code.integer(0))
        for height in [most, *(height for height in (8, 4, 3, 2, 1) if height < most)]:
            with code.repeat(partial(fits, done, count, height)):
                row = done.get()
                first = [code.load(packed + lane) if biased else code.vector(0) for lane in lanes]
                sums = [[Variable(value) for value in first] for _ in range(height)]
                weights = packed + panel * biased
                own = stream._replace(start=ahead).after(row * panel * sum(depth for _, depth in shapes))
                for operand, (row_stride, depth) in zip(operands, shapes, strict=True):
                    _add_product(
                        code,
                        sums,
                        Rows(operand + row * row_stride, row_stride),
                        Rows(weights, panel),
                        depth,
                        own,
                    )
                    weights, own = weights + depth * panel, own.after(height * depth * panel)
                _store(code, sums, Rows(into + row * stride, stride))
                done.set(row + height)

    code.call(
        ("multiply", shapes, biased, panel, stride, stream[1:]), multiply_panel, stream.start, *arguments
    )


def add_outer(
    code: Code,
    count: Val,
    operand: Rows,
    depth: int,
    delta: Rows,
    columns: Iterator[tuple[Number, int]],
    sums: Val,
    stream: Stream,
) -> None:
    """sums += operandᵀ · delta, over `count` rows."""

    def add_outer_block(
        code: Code, ahead: Val, count: Val, operand_at: Val, delta_at: Val, into: Val
    ) -> None:
        lanes = range(0, panel, code.lanes)
        block = [[Variable(code.vector(0)) for _ in lanes] for _ in range(height)]
        _accumulate(
            code,
            block,
            operand_at,
            1,
            operand.stride,
            Rows(delta_at, delta.stride),
            count,
            stream._replace(start=ahead),
        )
        for row, variables in enumerate(block):
            for lane, variable in zip(lanes, variables, strict=True):
                variable.set(variable.get() + code.load(into + (row * panel + lane)))
        _store(code, block, Rows(into, panel))

    for column, width in columns:
        panel = round_up(width, code.lanes)
        blocks = -(-depth // code.target.rows_in_registers(panel // code.lanes))
        for row, height in code.runs(depth, -(-depth // blocks)):
            key = ("outer", height, panel, operand.stride, delta.stride, stream[1:])
            into = sums + (column * depth + row * panel)
            ahead = stream.after(count * (column * depth + row * width)).start
            code.call(key, add_outer_block, ahead, count, operand.start + row, delta.start + column, into)


def add_rows(code: Code, count: Val, delta: Rows, columns: Iterator[tuple[Number, int]], sums: Val) -> None:
    """sums += Σ delta, over `count` rows."""
    for column, width in columns:
        totals = {lane: Variable(code.load(sums + (column + lane))) for lane in range(0, width, code.lanes)}
        with code.loop(0, count) as row:
            for lane, total in totals.items():
                total.set(total.get() + code.load(delta.start + (row * delta.stride + column + lane)))
        _store(code, [list(totals.values())], Rows(sums + column, 0))


def _add_product(code: Code, sums: Accumulators, left: Rows, right: Rows, depth: int, stream: Stream) -> None:
    if depth <= _LONG:
        return _accumulate(code, sums, left.start, left.stride, 1, right, depth, stream)
    # A whole panel is where the time goes, so it has fewer parts to add.
    for start, count in code.runs(depth, _LONG if right.stride == code.target.panel else _LONG // 4):
        part, below = _zeros_like(code, sums), Rows(right.start + start * right.stride, right.stride)
        ahead = stream.after(start * (len(sums) * right.stride))
        _accumulate(code, part, left.start + start, left.stride, 1, below, count, ahead)
        _add(sums, part)


def _accumulate(
    code: Code,
    sums: Accumulators,
    left: Val,
    row_stride: int,
    depth_stride: int,
    right: Rows,
    depth: Number,
    stream: Stream,
) -> None:
    """sums[i][j] += Σₖ left[i, k] · right[k, j], where j counts vectors."""

    def add(sums: Accumulators, k: Number) -> None:
        left_k, right_k = left + k * depth_stride, right.start + k * right.stride
        vectors = [code.load(right_k + j * code.lanes) for j in range(len(sums[0]))]
        for i, row in enumerate(sums):
            scalar = code.broadcast(left_k + i * row_stride)
            for total, vector in zip(row, vectors, strict=True):
                total.set(scalar * vector + total.get())

    # With few sums, each would wait for its own last addition. So several copies take the values of k in turn.
    vectors = len(sums) * len(sums[0])
    copies = min(4, _IN_FLIGHT // vectors)
    if copies < 2 or isinstance(depth, Val):
        with code.loop(0, depth) as k:
            stream.fetch(k, 1, vectors * code.lanes)
            add(sums, k)
        return
    others = [_zeros_like(code, sums) for _ in range(copies - 1)]
    for start, count in code.runs(int(depth), copies):
        stream.fetch(start, count, vectors * code.lanes)
        for turn, own in enumerate([sums, *others][:count]):
            add(own, start + turn)
    for own in others:
        _add(sums, own)


def _zeros_like(code: Code, sums: Accumulators) -> Accumulators:
    return [[Variable(code.vector(0)) for _ in row] for row in sums]


def _add(sums: Accumulators, parts: Accumulators) -> None:
    for total, part in zip(chain(*sums), chain(*parts), strict=True):
        total.set(total.get() + part.get())


def _store(code: Code, sums: Accumulators, into: Rows) -> None:
    for i, row in enumerate(sums):
        for j, total in enumerate(row):
            code.store(into.start + (i * into.stride + j * code.lanes), total.get())
