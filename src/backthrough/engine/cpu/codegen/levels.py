"""This driver runs a step up a DAG. A level's nodes are dealt out in rounds, a tile to each worker.

A step's inputs are a node's x and then each child's states; its outputs are the node's states. Forwards it
reads children straight from the tables of states. Backwards the tables hold deltas. A node's is complete when
its level comes, as its parents are all in later ones. Workers leave their children's shares side by side, and
one thread then adds them to the tables in the nodes' order: no two threads meet at a shared child, and sums
never vary.
"""

from collections.abc import Callable, Iterator
from enum import IntEnum

from backthrough.engine.cpu.codegen.builder import POINTER, Code, Number, Val
from backthrough.engine.cpu.codegen.step import Tile
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.threads import Backward, Driver, Header, Variant
from backthrough.engine.cpu.schedule import TAPE, Record, schedule_backward, schedule_forward
from backthrough.engine.ir.derive import Derivative
from backthrough.engine.ir.graph import Program
from backthrough.engine.ir.operations import Row

_TILE_ROWS = 96
_WORK_PER_ROUND = 1 << 17  # multiplications; with fewer, a second worker costs more than it saves


class Field(IntEnum):
    LEVELS = 0
    BOUNDS = 1  # the node at which each level begins, and that at which the last one ends
    CHILDREN = 2
    INPUTS = 3
    ZEROS = 4  # a row as wide as any
    TAPE = 5  # its first row is that of the first node in BOUNDS
    ROUND_START = 6  # these three are the kernel's own
    ROUND_STOP = 7
    ROUND_ROWS = 8  # for each worker
    TABLES = 9  # from here: x and each state's table, or backwards their gradients, all dense


class LevelDriver(Driver):
    def __init__(self, program: Program, derivative: Derivative, target: Target, variant: Variant) -> None:
        self.backward = isinstance(variant, Backward)
        if isinstance(variant, Backward):
            (self.schedule,) = schedule_backward(derivative, target.lanes, *variant)
        else:
            (self.schedule,) = schedule_forward(
                program, derivative.saved if variant.saving else (), target.lanes
            )
        super().__init__(program, [self.schedule], target)
        self.starts = self.reserve(
            self.schedule, {name: _TILE_ROWS for name in self.schedule.records if name != TAPE}
        )
        self.state_widths = program.output_widths
        self.arity = (len(program.inputs) - 1) // len(program.outputs)
        self.input_widths = {
            k: node.width for k, node in enumerate(program.inputs) if isinstance(node.op, Row)
        }
        self.shares = Record(target.lanes)
        self.share_columns = {k: self.shares.add(width) for k, width in self.input_widths.items()}
        self.least_rows = min(_TILE_ROWS, 1 + _WORK_PER_ROUND // (self.layout.packed_size + 64))

    def workspace_size(self, workers: int) -> int:
        shares = workers * _TILE_ROWS * self.shares.stride if self.backward else 0
        return super().workspace_size(workers) + shares

    def _shares(self, call: Val) -> Val:
        """Find what one round's nodes hand down. It lies behind the workers' memory."""
        before = call.read(Header.WORKERS) * (self.layout.sums_size + self.private) + self.layout.packed_size
        return call.read(Header.WORKSPACE, POINTER) + before

    def rounds(self, code: Code, call: Val, run_round: Callable[[Number], None]) -> None:
        fields, workers = self.fields(call), call.read(Header.WORKERS)
        levels, bounds = fields.read(Field.LEVELS), fields.read(Field.BOUNDS, POINTER)
        with code.loop(0, levels) as turn:
            level = levels - 1 - turn if self.backward else turn
            first, last = bounds.read(level), bounds.read(level + 1)
            # Equal rounds, and not a stub at the end.
            size = _parts(last - first, _parts(last - first, workers * _TILE_ROWS).at_least(1))
            with code.loop(first, last, size) as start:
                stop = (start + size).at_most(last)
                rows = _parts(stop - start, workers).at_least(self.least_rows)
                fields.write(Field.ROUND_START, start)
                fields.write(Field.ROUND_STOP, stop)
                fields.write(Field.ROUND_ROWS, rows)
                run_round(_parts(stop - start, rows))
                if self.backward:
                    self._hand_down(code, call, start, stop)

    def work(self, code: Code, call: Val, worker: Val, packed: Val, sums: Val, memory: Val) -> None:
        fields, prefix = self.fields(call), "d_" if self.backward else ""
        rows = fields.read(Field.ROUND_ROWS)
        first = fields.read(Field.ROUND_START) + worker * rows
        count = (fields.read(Field.ROUND_STOP) - first).at_most(rows)

        strided = {
            f"{prefix}output{k}": (fields.read(Field.TABLES + 1 + k, POINTER) + first * width, width)
            for k, width in enumerate(self.state_widths)
        }
        gathered = {}
        if self.backward:
            shares = self._shares(call) + worker * rows * self.shares.stride
            strided |= {
                f"d_input{k}": (shares + at, self.shares.stride) for k, at in self.share_columns.items()
            }
        else:
            gathered = {f"input{k}": code.stack(POINTER, _TILE_ROWS) for k in self.input_widths}
            zeros = fields.read(Field.ZEROS, POINTER)
            with code.loop(0, count) as row:
                for k, present, address in self._sources(fields, first + row):
                    gathered[f"input{k}"].write(row, present.select(address, zeros))

        def tensor_row(name: str, row: Val) -> Val:
            if name in gathered:
                return gathered[name].read(row, POINTER)
            start, stride = strided[name]
            return start + row * stride

        records = {name: memory + start for name, start in self.starts.items()}
        tape_row = first - fields.read(Field.BOUNDS, POINTER).read(0)
        records[TAPE] = fields.read(Field.TAPE, POINTER) + tape_row * self.schedule.records[TAPE].stride
        tile = Tile(code, self.schedule, self.layout, packed, sums, count, records, tensor_row)
        tile.step()
        tile.add_weight_gradients()

    def _hand_down(self, code: Code, call: Val, start: Val, stop: Val) -> None:
        with code.loop(start, stop) as node:
            shares = self._shares(call) + (node - start) * self.shares.stride
            for k, present, address in self._sources(self.fields(call), node):
                with code.when(present):
                    for column, count in code.runs(self.input_widths[k], code.lanes):
                        share = code.load(shares + self.share_columns[k] + column, count)
                        code.store(address + column, code.load(address + column, count) + share, count)

    def _sources(self, fields: Val, node: Val) -> Iterator[tuple[int, Val, Val]]:
        """Yield each input of a node's step: its number, whether the node has it, and its row in its table."""
        for k, width in self.input_widths.items():
            if k == 0:
                table, row = 0, fields.read(Field.INPUTS, POINTER).read(node)
            else:
                slot, state = divmod(k - 1, len(self.state_widths))
                table, row = 1 + state, fields.read(Field.CHILDREN, POINTER).read(node * self.arity + slot)
            yield k, row >= 0, fields.read(Field.TABLES + table, POINTER) + row * width


def _parts(count: Val, size: Number) -> Val:
    """⌈count / size⌉"""
    return (count + size - 1) // size
