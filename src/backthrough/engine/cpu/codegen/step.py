"""Emit one step on a tile of rows. A driver decides which rows those are, and where they lie."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import assert_never

from backthrough.engine.cpu.codegen.builder import Code, Number, Val, Variable
from backthrough.engine.cpu.codegen.pointwise import EMITTERS
from backthrough.engine.cpu.codegen.products import Rows, add_outer, multiply
from backthrough.engine.cpu.codegen.weights import WeightLayout
from backthrough.engine.cpu.schedule import Place, Schedule, Sweep, round_up
from backthrough.engine.ir.graph import Node
from backthrough.engine.ir.operations import Const, Pointwise, Product, Row, Spread, Total, Unit

_VECTORS_AT_ONCE = 2  # an activation is a long chain of dependent operations; a second one fills its gaps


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
        products = [s for s in self.schedule.stages if isinstance(s, Node) and isinstance(s.op, Product)]
        for stage in self.schedule.stages:
            if isinstance(stage, Sweep):
                self._sweep(stage)
                continue
            match stage.op:
                case Product(_, biases):
                    fetch(products.index(stage), len(products))
                    operands = [(self._rows(arg), arg.width) for arg in stage.args]
                    packed, result = self.packed + self.layout.packed[stage], self._rows(stage)
                    multiply(self.code, self.count, operands, packed, bool(biases), result, stage.width)
                case Total():
                    self._total(stage)
                case Row() | Unit() | Const() | Spread() | Pointwise():
                    raise AssertionError(f"{stage.op!r} belongs in a sweep")
                case _:
                    assert_never(stage.op)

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

    def _address(self, place: Place, row: Val) -> Val:
        if place.space not in self.records:
            return self.tensors(place.space, row) + place.column
        start, stride = self._rows_at(place)
        return start + row * stride

    def _total(self, node: Node) -> None:
        code, (arg,) = self.code, node.args
        with code.loop(0, self.count) as row:
            total = Variable(code.vector(0))
            for column, count in code.runs(arg.width, code.lanes):
                total.set(
                    total.get() + code.load(self._address(self.schedule.place(arg), row) + column, count)
                )
            folded = total.get()
            for shift in range(code.lanes.bit_length() - 1):
                folded += code.shuffle(folded, folded, [lane ^ (1 << shift) for lane in range(code.lanes)])
            code.store(self._address(self.schedule.place(node), row), folded)

    def _sweep(self, sweep: Sweep) -> None:
        code = self.code
        width = [*sweep.nodes, *sweep.sums, *(node for node, _ in sweep.stores)][0].width
        with code.loop(0, self.count) as row:
            for column, count in code.runs(width, code.lanes * _VECTORS_AT_ONCE):
                self._sweep_columns(sweep, row, column, count)

    def _sweep_columns(self, sweep: Sweep, row: Val, column: Number, count: int) -> None:
        code, schedule = self.code, self.schedule
        lanes = round_up(count, code.lanes)
        known: dict[Node, Val] = {}

        def touched(place: Place) -> int | None:
            # Records are padded. What their spare lanes hold never reaches a result.
            return None if place.space in self.records else count

        def value(node: Node) -> Val:
            if node not in known:
                if isinstance(node.op, Const):
                    known[node] = code.vector(node.op.value, lanes)
                elif isinstance(node.op, Unit):
                    known[node] = code.load(self.packed + self.layout.packed[node] + column, lanes=lanes)
                else:
                    place = schedule.origins.get(node) or schedule.homes[node]
                    known[node] = code.load(self._address(place, row) + column, touched(place), lanes)
            return known[node]

        for node in sweep.nodes:
            match node.op:
                case Spread():
                    known[node] = code.broadcast(self._address(schedule.place(node.args[0]), row), lanes)
                case Pointwise():
                    known[node] = EMITTERS[node.op](*map(value, node.args))
                case Row() | Unit() | Const() | Product() | Total():
                    raise AssertionError(f"{node.op!r} is not computed in a sweep")
                case _:
                    assert_never(node.op)
        stores = [
            (self._address(place, row) + column, value(node), touched(place)) for node, place in sweep.stores
        ]
        for node in sweep.sums:
            address = self.sums + self.layout.sums[node, None] + column
            stores.append((address, code.load(address, lanes=lanes) + value(node), None))
        for store in stores:
            code.store(*store)
