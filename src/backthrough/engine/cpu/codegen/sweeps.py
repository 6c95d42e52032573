"""A sweep as loops over one row. Pointwise work, its gathers and its scatters share the loops.

Vectors run along the innermost axis that all of the sweep's nests have. Where that axis is short, a block of
vectors takes in several turns of the next axis too.
"""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import NamedTuple, assert_never

from backthrough.engine.cpu.codegen.access import Combination, deposit, is_compact, lanes_for, read
from backthrough.engine.cpu.codegen.builder import Code, Number, Val, Variable
from backthrough.engine.cpu.codegen.pointwise import EMITTERS
from backthrough.engine.cpu.schedule import Sweep, round_up
from backthrough.engine.ir.graph import Node
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import Const, Gather, Largest, Pointwise, Product, Row, Scatter, Unit

_VECTORS_AT_ONCE = 2  # An activation is a long chain of dependent operations; a second one fills its gaps.

_SUM = Combination(operator.add, 0.0)
# NaN on either side comes through. The running maximum is `a`, so the test for NaN does not wait for it.
_MAXIMUM = Combination(lambda a, b: b.equals(b).select((b > a).select(b, a), b), -math.inf)


def combination(target: Node) -> Combination:
    return _MAXIMUM if isinstance(target.op, Largest) else _SUM


class Memory(NamedTuple):
    start: Val
    padded: bool  # It ends in a whole vector, whose spare lanes never reach a result.


class Write(NamedTuple):
    node: Node
    into: Memory
    adds: bool = False


class _Loops(NamedTuple):
    """The loops cover groups × length × inner columns. A block takes `run` turns of the middle loop."""

    groups: int
    length: int
    inner: int
    run: int

    def offsets(self, nest: Nest, count: int) -> list[int]:
        """List the column of each lane of a block, from that of its first."""
        across, rest = nest.peel(self.inner)
        return [i * rest.innermost.stride + j * across for i in range(count) for j in range(self.inner)]

    def step(self, nest: Nest) -> int:
        return nest.peel(self.inner)[1].innermost.stride

    def first_column(self, nest: Nest, group: Number) -> Number:
        column: Number = nest.offset
        outer = nest.peel(self.inner)[1].peel(self.length)[1].axes
        for size, stride in reversed(outer[1:]):
            column, group = column + (group - group // size * size) * stride, group // size
        return column + group * outer[0].stride if outer else column


def _choose_loops(width: int, nests: Sequence[Nest], lanes: int) -> _Loops:
    block = lanes * _VECTORS_AT_ONCE
    inner = math.gcd(width, *(nest.innermost.size for nest in nests))
    length = math.gcd(width // inner, *(nest.peel(inner)[1].innermost.size for nest in nests))
    if inner > block or length == 1:
        return _Loops(width // inner, inner, 1, block)
    loops = _Loops(width // inner // length, length, inner, block // inner)
    compact = inner == 1 or all(is_compact(loops.offsets(nest, loops.run), lanes) for nest in nests)
    return loops if compact else loops._replace(run=1)


def emit_sweep(code: Code, sweep: Sweep, homes: Mapping[Node, Memory], writes: Sequence[Write]) -> None:
    """Emit a sweep on one row. `homes` says where a node lies that the sweep does not compute."""
    nests = [node.op.nest for node in sweep.nodes if isinstance(node.op, Gather)]
    nests += [each.nest for each in sweep.deposits]
    loops = _choose_loops(sweep.width, nests, code.lanes)
    flat = loops.groups == loops.inner == 1

    def lanes_of(count: int) -> int:
        size = count * loops.inner
        return round_up(size, code.lanes) if flat or size > code.lanes else lanes_for(size)

    def block(group: Number, turn: Number, count: int) -> list[Val]:
        """Emit a block's work, and return what it has to deposit."""
        size = count * loops.inner
        lanes = lanes_of(count)
        column = (group * loops.length + turn) * loops.inner
        known: dict[Node, Val] = {}

        def touched(memory: Memory) -> int | None:
            return None if flat and memory.padded else size

        def value(node: Node) -> Val:
            if node not in known:
                if isinstance(node.op, Const):
                    known[node] = code.vector(node.op.value, lanes)
                else:
                    known[node] = code.load(homes[node].start + column, touched(homes[node]), lanes)
            return known[node]

        for node in sweep.nodes:
            match node.op:
                case Gather(nest):
                    at = loops.first_column(nest, group) + turn * loops.step(nest)
                    known[node] = read(homes[node.args[0]].start + at, loops.offsets(nest, count), lanes)
                case Pointwise():
                    known[node] = EMITTERS[node.op](*map(value, node.args))
                case Row() | Unit() | Const() | Product() | Scatter() | Largest():
                    raise AssertionError(f"{node.op!r} is not computed in a sweep")
                case _:
                    assert_never(node.op)
        results = [value(write.node) for write in writes]
        deposits = [value(each.source) for each in sweep.deposits]
        for (_, into, adds), result in zip(writes, results, strict=True):
            address = into.start + column
            code.store(
                address, code.load(address, touched(into), lanes) + result if adds else result, touched(into)
            )
        return deposits

    def put(index: int, group: Number, turn: Number, count: int, value: Val) -> None:
        _, nest, target = sweep.deposits[index]
        address = homes[target].start + (loops.first_column(nest, group) + turn * loops.step(nest))
        deposit(address, loops.offsets(nest, count), value, combination(target))

    for group, _ in code.runs(loops.groups, 1):
        # A deposit that stays on the same columns through the middle loop is gathered in registers first.
        totals = {
            index: Variable(code.vector(combination(each.target).neutral, lanes_of(loops.run)))
            for index, each in enumerate(sweep.deposits)
            if loops.step(each.nest) == 0 and loops.length >= 2 * loops.run
        }
        for turn, count in code.runs(loops.length, loops.run):
            for index, value in enumerate(block(group, turn, count)):
                if index in totals and count == loops.run:
                    combine = combination(sweep.deposits[index].target).combine
                    totals[index].set(combine(totals[index].get(), value))
                else:
                    put(index, group, turn, count, value)
        for index, total in totals.items():
            put(index, group, 0, loops.run, total.get())
