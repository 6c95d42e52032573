"""Emit one step on a tile of rows. A driver decides which rows those are, and where they lie."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from backthrough.engine.cpu.codegen.builder import Code, Number, Val
from backthrough.engine.cpu.codegen.products import Rows, add_outer, multiply, panels
from backthrough.engine.cpu.codegen.sweeps import Memory, Write, combination, emit_sweep
from backthrough.engine.cpu.codegen.team import Share, Team, taken_by
from backthrough.engine.cpu.codegen.weights import WeightLayout
from backthrough.engine.cpu.schedule import Place, Schedule, Sweep, round_up
from backthrough.engine.cpu.tiling import SHARED_WORK
from backthrough.engine.ir.graph import Node
from backthrough.engine.ir.operations import Unit

_PER_COLUMN = 64  # A sweep takes about as long for a column as so many multiplications.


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
    team: Team | None = (
        None  # It shares each stage that is large enough: a product by columns, and a sweep by rows.
    )

    def step(self, fetch: Callable[[int, int], None] = lambda part, parts: None) -> None:
        """`fetch(k, n)` asks for the k-th of n parts of the next step's memory, which arrives during a product."""
        products = [stage for stage in self.schedule.stages if isinstance(stage, Node)]
        if not products:
            fetch(0, 1)
        if self.schedule.targets:
            self._clear_targets()
        for is_sweep, group in groupby(self.schedule.stages, lambda stage: isinstance(stage, Sweep)):
            stages: list[Any] = list(group)
            if is_sweep:
                with self._sharing(_PER_COLUMN * sum(sweep.width for sweep in stages), self.count) as share:
                    for sweep in stages:
                        self._sweep(sweep, *(share.span(self.count) if share else (0, self.count)))
                continue
            # A single row waits for its weights as long as two take to be multiplied.
            size = sum(node.width * arg.width for node in stages for arg in node.args)
            with self._sharing(size, self.count.at_least(2)) as share:
                for node in stages:
                    with taken_by(share, 0):
                        fetch(products.index(node), len(products))
                    operands = [(self._rows(arg), arg.width) for arg in node.args]
                    columns = panels(self.code, node.width, share, self.layout.first_panel[node])
                    packed = self.packed + self.layout.packed[node]
                    multiply(
                        self.code,
                        self.count,
                        operands,
                        packed,
                        bool(node.op.biases),
                        self._rows(node),
                        columns,
                    )

    def add_weight_gradients(self) -> None:
        """Add the matrices' gradients for these rows of the tape and the deltas."""
        places, first = self.schedule.origins | self.schedule.waiting, 0
        with self._sharing(self.layout.sums_size, self.count) as share:
            for (delta, operand), at in self.layout.sums.items():
                if operand:
                    left, right = self._rows_at(places[operand]), self._rows_at(places[delta])
                    columns = panels(self.code, delta.width, share, first)
                    add_outer(self.code, self.count, left, operand.width, right, columns, self.sums + at)
                    first += -(-delta.width // self.code.target.panel)

    def _sharing(self, work_per_row: int, rows: Val) -> AbstractContextManager[Share | None]:
        return self.team.sharing(rows * work_per_row >= SHARED_WORK) if self.team else nullcontext()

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
