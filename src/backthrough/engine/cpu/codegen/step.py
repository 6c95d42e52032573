"""Emit one step on a tile of rows. A driver decides which rows those are, and where they lie."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from backthrough.engine.cpu.codegen.builder import Code, Number, Val
from backthrough.engine.cpu.codegen.crew import Crew
from backthrough.engine.cpu.codegen.products import Rows, add_outer, add_rows, multiply, panels
from backthrough.engine.cpu.codegen.streams import Stream
from backthrough.engine.cpu.codegen.sweeps import Memory, Write, combination, emit_sweep
from backthrough.engine.cpu.codegen.team import Share, taken_by
from backthrough.engine.cpu.codegen.weights import WeightLayout
from backthrough.engine.cpu.schedule import Place, Schedule, Sweep, round_up
from backthrough.engine.cpu.tiling import THREADS_WORK, multiplications
from backthrough.engine.ir.graph import Node
from backthrough.engine.ir.operations import Product, Unit

_PER_COLUMN = 64  # A sweep takes about as long for a column as so many multiplications.


class Wanted(NamedTuple):
    """Later work will read or write as many of these rows as the tile has."""

    rows: Rows
    written: bool


@dataclass
class Tile:
    code: Code
    schedule: Schedule
    layout: WeightLayout
    packed: Val
    sums: Val
    count: Val
    records: Mapping[str, Val]  # the first row of each record
    tensors: Callable[[str, Val], Val]  # (name, row of the tile) -> that row in the caller's tensor
    crew: Crew | None = None  # It shares each large stage: a product by columns, and a sweep by rows.
    # Weights that overflow a cache are read backwards at every other step, so that those read last are still there.
    backwards: Val | None = None

    def step(
        self, fetch: Callable[[int, int], None] = lambda part, parts: None, wanted: Wanted | None = None
    ) -> None:
        """`fetch(k, n)` asks for the k-th of n parts of the next step's tensors, which arrives during a product."""
        products = self.schedule.products
        if not products:
            fetch(0, 1)
        stream = self._stream(wanted, multiplications(products))
        if self.schedule.targets:
            self._clear_targets()
        for independent, sweeps in self.schedule.stages:
            if independent:
                # A single row waits for its weights as long as two take to be multiplied.
                with self._sharing(multiplications(independent), self.count.at_least(2)) as share:
                    for node in self._in_turn(independent):
                        place = products.index(node)
                        with taken_by(share, 0):
                            fetch(place, len(products))
                        done = self.count * multiplications(products[:place])
                        self._multiply(node, share, stream.after(done))
            if sweeps:
                with self._sharing(_PER_COLUMN * sum(sweep.width for sweep in sweeps), self.count) as share:
                    for sweep in sweeps:
                        self._sweep(sweep, *(share.span(self.count) if share else (0, self.count)))

    def add_weight_gradients(self, wanted: Wanted | None = None) -> None:
        """Add the gradients that waited for these rows of the tape and the deltas. Each column has one thread."""
        places, late, first = self.schedule.origins | self.schedule.waiting, self.schedule.late_sums, 0
        stream = self._stream(wanted, sum(delta.width * operand.width for delta, operand in late if operand))
        with self._sharing(self.layout.sums_size, self.count) as share:
            for delta, operand in late:
                right, sums = self._rows_at(places[delta]), self.sums + self.layout.sums[delta, operand]
                columns = panels(self.code, delta.width, share, first)
                if not operand:
                    add_rows(self.code, self.count, right, columns, sums)
                    continue
                left = self._rows_at(places[operand])
                add_outer(self.code, self.count, left, operand.width, right, columns, sums, stream)
                first += -(-delta.width // self.code.target.panel)
                stream = stream.after(self.count * (delta.width * operand.width))

    def _in_turn(self, products: list[Node]) -> Iterator[Node]:
        if self.backwards is None or len(products) == 1:
            yield from products
            return
        with self.code.loop(0, len(products)) as turn:
            due = self.backwards.select(len(products) - 1 - turn, turn)
            for place, node in enumerate(products):
                with self.code.when(due.equals(place)):
                    yield node

    def _multiply(self, node: Node, share: Share | None, stream: Stream) -> None:
        assert isinstance(node.op, Product)
        operands = [(self._rows(arg), arg.width) for arg in node.args]
        columns = panels(self.code, node.width, share, self.layout.first_panel[node], self.backwards)
        packed, biased = self.packed + self.layout.packed[node], bool(node.op.biases)
        multiply(self.code, self.count, operands, packed, biased, self._rows(node), columns, stream)

    def _stream(self, wanted: Wanted | None, work_per_row: int) -> Stream:
        """Spread the wanted rows over the products. Without any, ask for them now."""
        if wanted and work_per_row:
            return Stream(wanted.rows.start, Fraction(wanted.rows.stride, work_per_row), wanted.written)
        if wanted:
            with self.code.loop(0, self.count * wanted.rows.stride, self.code.line) as at:
                self.code.prefetch(wanted.rows.start + at, wanted.written)
        return Stream(self.packed, Fraction(0), written=False)

    def _sharing(self, work_per_row: int, rows: Val) -> AbstractContextManager[Share | None]:
        return self.crew.sharing(rows * work_per_row // THREADS_WORK) if self.crew else nullcontext()

    def _rows(self, node: Node) -> Rows:
        return self._rows_at(self.schedule.place(node))

    def _rows_at(self, place: Place) -> Rows:
        return Rows(self.records[place.space] + place.column, self.schedule.records[place.space].stride)

    def _memory(self, place: Place, row: Val) -> Memory:
        if place.space not in self.records:
            return Memory(self.tensors(place.space, row), padded=False)
        start, stride = self._rows_at(place)
        return Memory(start + row * stride, padded=True)

    def _home(self, row: Val, node: Node) -> Memory:
        if isinstance(node.op, Unit):
            return Memory(self.packed + self.layout.packed[node], padded=True)
        return self._memory(self.schedule.origins.get(node) or self.schedule.homes[node], row)

    def _clear_targets(self) -> None:
        code = self.code
        with code.loop(0, self.count) as row:
            for node in self.schedule.targets:
                start = self._home(row, node).start
                for column, count in code.runs(round_up(node.width, code.lanes), 4 * code.lanes):
                    code.store(start + column, code.vector(combination(node).neutral, count))

    def _sweep(self, sweep: Sweep, first: Number, stop: Val) -> None:
        assert not (self.crew and sweep.sums), "Threads would add their rows to one sum at once."
        with self.code.loop(first, stop) as row:
            writes = [Write(node, self._memory(to, row), to.adds) for node, to in sweep.stores]
            for node in sweep.sums:
                writes.append(Write(node, Memory(self.sums + self.layout.sums[node, None], True), adds=True))
            # Each address is found once a row, before the loops over its columns.
            read = [*sweep.operands, *(arg for node in sweep.nodes for arg in node.args)]
            read += [each.target for each in sweep.deposits]
            stored = {*self.schedule.origins, *self.schedule.homes, *self.layout.packed}
            homes = {node: self._home(row, node) for node in dict.fromkeys(read) if node in stored}
            emit_sweep(self.code, sweep, homes, writes)
