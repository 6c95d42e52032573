"""This driver runs a program up a DAG. The workers share each level's rows, and meet before the next.

A level is one *phase* on its nodes. If the program has messages, a phase on the edges to their children comes first.

Forwards, a step reads children straight from the tables of states. Backwards, it leaves each child's share of the
gradient in that edge's own row. All of a node's parents are in later levels, so when its turn comes it adds up
the shares of the edges that lead to it. No two threads write to one row, and sums never vary.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from backthrough.engine.cpu.codegen.builder import POINTER, Code, Number, Val, Variable
from backthrough.engine.cpu.codegen.crew import Crew, assembled
from backthrough.engine.cpu.codegen.products import Rows
from backthrough.engine.cpu.codegen.step import Tile, Wanted
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.threads import Backward, Driver, Header, Variant, team_of
from backthrough.engine.cpu.schedule import (
    LINE,
    TAPE,
    Record,
    Schedule,
    round_up,
    schedule_backward,
    schedule_forward,
)
from backthrough.engine.ir.branching import Branching, steps_of
from backthrough.engine.ir.derive import Derivative, derive
from backthrough.engine.ir.graph import Program
from backthrough.engine.ir.operations import Row
from backthrough.engine.layout import NONE

TILE_ROWS = 48
_WORK_PER_ROUND = 1 << 17  # multiplications; with fewer, a second worker costs more than it saves

LEAF, INNER, EDGE = range(3)  # These are the kinds of phase, in the order of `steps_of`.


class Field(IntEnum):
    LEVELS = 0
    BOUNDS = 1  # These five are the arrays of `Levels`.
    STARTS = 2
    CHILDREN = 3
    PARENTS = 4
    INPUTS = 5
    INPUT_ROWS = 6
    ZEROS = 7  # a row as wide as any, and as an integer
    BOARDS = 8  # one address for each of `Board`
    TAPE_STARTS = 13  # one for each kind of phase
    KIND = 16  # These four are the kernel's own.
    FIRST = 17
    STOP = 18
    ROWS = 19  # for each worker
    TAPE = 20
    TABLES = 21  # x and each state's table, or backwards their gradients; an address and two strides each


class Board(IntEnum):
    """Phases leave their results for later ones in this memory. Forwards only the first is used."""

    EDGES = 0  # For each edge, its messages; or backwards its child's shares.
    NODES = 1  # For each node, the gradients of its sums of messages.
    INPUTS = 2  # For each node and then each edge, its share of the gradient of x.
    LAST_EDGE = 3  # The edges that lead to a node are a linked list of integers.
    EARLIER_EDGE = 4


class _Step(NamedTuple):
    program: Program
    schedule: Schedule
    tape_width: int
    starts: dict[str, int]  # where its records begin in a worker's memory


class LevelDriver(Driver):
    inner_inputs = True

    def __init__(self, program: Program, derivative: Derivative, target: Target, variant: Variant) -> None:
        self.backward, self.branching = isinstance(variant, Backward), Branching.of(program)
        programs, lanes = steps_of(program, self.inner_inputs), target.lanes
        derivatives = [derive(each) for each in programs]
        schedules = [
            schedule_backward(own, lanes, (True,) * len(own.d_inputs), variant.for_weights)[0]
            if isinstance(variant, Backward)
            else schedule_forward(each, own.saved if variant.saving else (), lanes)[0]
            for each, own in zip(programs, derivatives, strict=True)
        ]
        super().__init__(program, schedules, target)

        self.input_width = program.signature.inputs[0]
        self.x, self.states, self.messages = (
            _Columns(widths, lanes)
            for widths in ([self.input_width], self.branching.states, self.branching.messages)
        )
        # A worker's memory begins with a tile of sums, and then a row for the shares that nothing takes.
        self.sums = self.states if self.backward else self.messages
        self.spare = TILE_ROWS * self.sums.stride
        ends = [self.spare + max(self.x.stride, self.states.stride)]
        self.steps = []
        for each, own, schedule in zip(programs, derivatives, schedules, strict=True):
            self.private = ends[0]  # The steps take turns, so they share the rest.
            starts = self.reserve(schedule, {name: TILE_ROWS for name in schedule.records if name != TAPE})
            self.steps.append(_Step(each, schedule, Record(lanes, own.saved).stride, starts))
            ends.append(self.private)
        self.private = max(ends)
        self.least_rows = min(TILE_ROWS, 1 + _WORK_PER_ROUND // (self.layout.packed_size + 64))

    def board_sizes(self, leaves: int, nodes: int, edges: int) -> list[int]:
        """Count the floats of each `Board`."""
        if not self.backward:
            return [edges * self.messages.stride, 0, 0, 0, 0]
        users = leaves if not self.inner_inputs else nodes + edges if self.branching.messages else nodes
        tables = [edges * self.states.stride, nodes * self.messages.stride, users * self.x.stride]
        return [*tables, round_up(2 * nodes, LINE), round_up(2 * edges, LINE)]

    def rounds(self, code: Code, call: Val, work: Callable[[Val], None]) -> None:
        dag = _Dag(self, self.fields(call))
        if self.backward:
            dag.link_edges()
        with assembled(team_of(call)._replace(size=call.read(Header.WORKERS))) as crew:
            self._phases(code, dag, crew, work)
            if self.backward:
                self._sum_for_inputs(code, dag, crew)

    def _phases(self, code: Code, dag: "_Dag", crew: Crew, work: Callable[[Val], None]) -> None:
        fields, per_level = dag.fields, len(self.steps) - 1
        phases = (fields.read(Field.LEVELS) - 1) * per_level + 1
        with code.loop(0, phases) as turn:
            phase = phases - 1 - turn if self.backward else turn
            level, on_edges = _parts(phase, per_level), phase % per_level > 0
            first, stop = (dag.read(Field.BOUNDS, level + k) for k in (0, 1))
            first, stop = (on_edges.select(dag.read(Field.STARTS, node), node) for node in (first, stop))
            rows = _parts(stop - first, crew.size).at_least(self.least_rows)
            fields.write(Field.KIND, on_edges.select(EDGE, level.at_most(INNER)))
            fields.write(Field.FIRST, first)
            fields.write(Field.STOP, stop)
            fields.write(Field.ROWS, rows)
            with crew.sharing(_parts(stop - first, rows)) as share:
                work(share.part)

    def work(self, code: Code, call: Val, worker: Val, packed: Val, sums: Val, memory: Val) -> None:
        dag = _Dag(self, self.fields(call))
        rows = dag.fields.read(Field.ROWS)
        start = dag.fields.read(Field.FIRST) + worker * rows
        stop = (start + rows).at_most(dag.fields.read(Field.STOP))
        # The tiles are of one size, with no stub at the end.
        size = _parts(stop - start, _parts(stop - start, TILE_ROWS).at_least(1))
        for kind, step in enumerate(self.steps):
            with code.when(dag.fields.read(Field.KIND).equals(kind)), code.loop(start, stop, size) as first:
                count, pointers = (stop - first).at_most(size), dict[str, Val]()
                find = self._backward_rows if self.backward else self._forward_rows
                with code.loop(0, count) as row:
                    own = memory + row * self.sums.stride
                    for name, address in find(dag, kind, first + row, own, memory + self.spare):
                        pointers[name] = code.stack(POINTER, TILE_ROWS)
                        pointers[name].write(row, address)

                def tensor_row(name: str, row: Val, pointers: dict[str, Val] = pointers) -> Val:
                    return pointers[name].read(row, POINTER)

                records = {name: memory + at for name, at in step.starts.items()}
                tape_row = first - dag.read(Field.BOUNDS, 1) if kind == INNER else first
                tape = dag.fields.read(Field.TAPE, POINTER) + dag.fields.read(Field.TAPE_STARTS + kind)
                records[TAPE] = tape + tape_row * step.tape_width
                tile = Tile(code, step.schedule, self.layout, packed, sums, count, records, tensor_row)
                following = records[TAPE] + (first + size < stop).select(size, 0) * step.tape_width
                tile.step(wanted=Wanted(Rows(following, step.tape_width), not self.backward))
                tile.add_weight_gradients()

    def _forward_rows(self, dag: "_Dag", kind: int, at: Val, own: Val, _: Val) -> Iterator[tuple[str, Val]]:
        """Yield each tensor's name and its row for one node or edge. Sums of messages are made in `own`."""
        code, zeros, states = at.code, dag.fields.read(Field.ZEROS, POINTER), range(len(self.states.widths))
        x = dag.input_of(kind, at)
        inputs = [(x >= 0).select(dag.table(0, x), zeros)]
        outputs = [dag.table(1 + k, at) for k in states]
        if kind == EDGE:
            inputs += [dag.table(1 + k, dag.read(Field.CHILDREN, at)) for k in states]
            outputs = self.messages.within(dag.board(Board.EDGES, at))
        elif kind == INNER and self.branching.messages:
            inputs += self.messages.within(own)
            self.messages.fill(own, [zeros] * len(self.messages.widths))
            with code.loop(dag.read(Field.STARTS, at), dag.read(Field.STARTS, at + 1)) as edge:
                self.messages.add(own, dag.board(Board.EDGES, edge))
        elif kind == INNER:
            for present, edge in dag.places(at):
                # The edge of an empty place may lie past the end of the array.
                child = present.select(dag.fields.read(Field.CHILDREN, POINTER).skip(edge), zeros).read()
                inputs += [present.select(dag.table(1 + k, child), zeros) for k in states]
        for node, address in zip(self.steps[kind].program.inputs, inputs, strict=False):
            if isinstance(node.op, Row):
                yield node.op.tensor, address
        yield from ((f"output{k}", address) for k, address in enumerate(outputs))

    def _backward_rows(
        self, dag: "_Dag", kind: int, at: Val, own: Val, spare: Val
    ) -> Iterator[tuple[str, Val]]:
        """Yield each gradient's name and its row for one node or edge. A node's deltas are summed in `own`."""
        d_inputs = [dag.board(Board.INPUTS, at + dag.nodes if kind == EDGE else at)]
        if kind == EDGE:
            d_outputs = self.messages.within(dag.board(Board.NODES, dag.read(Field.PARENTS, at)))
            d_inputs += self.states.within(dag.board(Board.EDGES, at))
        else:
            d_outputs = self.states.within(own)
            self.states.fill(own, [dag.table(1 + k, at) for k in range(len(d_outputs))])
            with dag.edges_to(at) as edge:
                self.states.add(own, dag.board(Board.EDGES, edge))
        if kind == INNER and self.branching.messages:
            d_inputs += self.messages.within(dag.board(Board.NODES, at))
        elif kind == INNER:
            for present, edge in dag.places(at):
                d_inputs += self.states.within(present.select(dag.board(Board.EDGES, edge), spare))
        yield from ((f"d_output{k}", address) for k, address in enumerate(d_outputs))
        yield from ((f"d_input{k}", address) for k, address in enumerate(d_inputs))

    def _sum_for_inputs(self, code: Code, dag: "_Dag", crew: Crew) -> None:
        """Add the nodes' and edges' shares to the gradient of x. Each thread takes some of its rows."""
        users = [(INNER, dag.nodes if self.inner_inputs else dag.read(Field.BOUNDS, 1))]
        if self.inner_inputs and self.branching.messages:
            users.append((EDGE, dag.read(Field.STARTS, dag.nodes)))
        with crew.sharing(crew.size) as share:
            first, stop = share.span(dag.fields.read(Field.INPUT_ROWS))
            for kind, count in users:
                with code.loop(0, count) as at:
                    row = dag.input_of(kind, at)
                    with code.when((row >= first) & (row < stop)):
                        user = at + dag.nodes if kind == EDGE else at
                        self.x.add(dag.table(0, row), dag.board(Board.INPUTS, user))


class LeafInputsDriver(LevelDriver):
    """This driver serves a DAG in which only leaves have an input, and spares the other nodes its product."""

    inner_inputs = False


class _Columns:
    """Several tensors' rows lie side by side."""

    def __init__(self, widths: Sequence[int], lanes: int) -> None:
        record = Record(lanes)
        self.widths, self.columns = widths, [record.add(width) for width in widths]
        self.stride = round_up(record.size, LINE)

    def within(self, row: Val) -> list[Val]:
        return [row + column for column in self.columns]

    def fill(self, row: Val, sources: Sequence[Val], *, add: bool = False) -> None:
        code = row.code
        for into, source, width in zip(self.within(row), sources, self.widths, strict=True):
            for start, run in code.runs(width, 8 * code.lanes):
                for column in range(0, run, code.lanes):
                    at, count = start + column, min(code.lanes, run - column)
                    value = code.load(source + at, count)
                    code.store(into + at, value + code.load(into + at, count) if add else value, count)

    def add(self, row: Val, other: Val) -> None:
        self.fill(row, self.within(other), add=True)


class _Dag:
    """These methods emit the look-ups in a call's arrays."""

    def __init__(self, driver: LevelDriver, fields: Val) -> None:
        self.fields, self.arity = fields, driver.branching.arity or 0
        edges = driver.states if driver.backward else driver.messages
        self.strides = [edges.stride, driver.messages.stride, driver.x.stride]
        self.nodes = self.read(Field.BOUNDS, fields.read(Field.LEVELS))

    def read(self, array: int, index: Number) -> Val:
        return self.fields.read(array, POINTER).read(index)

    def table(self, number: int, row: Val) -> Val:
        at = Field.TABLES + 3 * number
        return self.fields.read(at, POINTER) + row * self.fields.read(at + 1)

    def board(self, board: Board, row: Val) -> Val:
        return self.fields.read(Field.BOARDS + board, POINTER) + row * self.strides[board]

    def input_of(self, kind: int, at: Val) -> Val:
        """Find the row of x for a node, or for an edge's parent."""
        return self.read(Field.INPUTS, self.read(Field.PARENTS, at) if kind == EDGE else at)

    def places(self, node: Val) -> Iterator[tuple[Val, Val]]:
        """Yield whether each of a node's places holds a child, and if so its edge."""
        first, stop = self.read(Field.STARTS, node), self.read(Field.STARTS, node + 1)
        return ((first + place < stop, first + place) for place in range(self.arity))

    def link_edges(self) -> None:
        code = self.fields.code
        last, earlier = (
            self.fields.read(Field.BOARDS + board, POINTER) for board in (Board.LAST_EDGE, Board.EARLIER_EDGE)
        )
        with code.loop(0, self.nodes) as node:
            last.write(node, code.integer(NONE))
        with code.loop(0, self.read(Field.STARTS, self.nodes)) as edge:
            child = self.read(Field.CHILDREN, edge)
            earlier.write(edge, last.read(child))
            last.write(child, edge)

    @contextmanager
    def edges_to(self, node: Val) -> Iterator[Val]:
        """Emit the block for each edge whose child is this node."""
        edge = Variable(self.read(Field.BOARDS + Board.LAST_EDGE, node))
        with node.code.repeat(lambda: edge.get() >= 0):
            yield edge.get()
            edge.set(self.read(Field.BOARDS + Board.EARLIER_EDGE, edge.get()))


def _parts(count: Val, size: Number) -> Val:
    """⌈count / size⌉"""
    return (count + size - 1) // size
