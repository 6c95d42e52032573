"""Emit one step on a tile of rows. A driver decides which rows those are, and where they lie."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from backthrough.engine.cpu.codegen.builder import Code, Val
from backthrough.engine.cpu.codegen.products import Rows, add_outer, multiply
from backthrough.engine.cpu.codegen.sweeps import Memory, Write, combination, emit_sweep
from backthrough.engine.cpu.codegen.weights import WeightLayout
from backthrough.engine.cpu.schedule import SUMMED, Place, Schedule, Sweep, round_up
from backthrough.engine.ir.graph import Node
from backthrough.engine.ir.operations import Product, Unit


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

    def step(self, fetch: Callable[[int, int], None] = lambda part, parts: None) -> None:
        """`fetch(k, n)` asks for the k-th of n parts of the next step's memory, which arrives during a product."""
        products = [stage for stage in self.schedule.stages if isinstance(stage, Node)]
        if not products:
            fetch(0, 1)
        if self.schedule.targets:
            self._clear_targets()
        for stage in self.schedule.stages:
            if isinstance(stage, Sweep):
                self._sweep(stage)
            else:
                assert isinstance(stage.op, Product)
                fetch(products.index(stage), len(products))
                operands = [(self._rows(arg), arg.width) for arg in stage.args]
                packed, result = self.packed + self.layout.packed[stage], self._rows(stage)
                multiply(self.code, self.count, operands, packed, bool(stage.op.biases), result, stage.width)

    def add_weight_gradients(self) -> None:
        """Add the matrices' gradients for these rows of the tape and the deltas."""
        places = self.schedule.origins | self.schedule.waiting
        for (delta, operand), at in self.layout.sums.items():
            if operand:
                left, right = self._rows_at(places[operand]), self._rows_at(places[delta])
                add_outer(self.code, self.count, left, operand.width, right, delta.width, self.sums + at)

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

    def _sweep(self, sweep: Sweep) -> None:
        with self.code.loop(0, self.count) as row:
            writes = [
                Write(node, self._memory(to, row), to.space.startswith(SUMMED)) for node, to in sweep.stores
            ]
            for node in sweep.sums:
                writes.append(Write(node, Memory(self.sums + self.layout.sums[node, None], True), adds=True))
            # Each address is found once a row, before the loops over its columns.
            read = [*sweep.operands, *(arg for node in sweep.nodes for arg in node.args)]
            read += [each.target for each in sweep.deposits]
            stored = {*self.schedule.origins, *self.schedule.homes, *self.layout.packed}
            homes = {node: self._home(row, node) for node in dict.fromkeys(read) if node in stored}
            emit_sweep(self.code, sweep, homes, writes)
