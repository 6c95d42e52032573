"""This driver runs a step along time. A worker takes a tile of sequences through all steps, with no barrier.

Sequences come longest first, so those still running are the first rows of the tile. The forward pass appends a
record to the tape for each row of each step; the backward pass consumes the tape from its end.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import partial

from backthrough.engine.cpu.codegen.builder import INT, POINTER, Code, Val, Variable
from backthrough.engine.cpu.codegen.step import Tile
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.threads import Driver, Header
from backthrough.engine.cpu.schedule import AFTER, BEFORE, DELTAS, LINE, SCRATCH, TAPE, Schedule
from backthrough.engine.ir.graph import Program

_WAITING_ROWS = 144  # deltas are gathered until a product over them is long enough to pay


class Field(IntEnum):
    BATCH = 0
    STEPS = 1
    REVERSE = 2
    LENGTHS = 3  # in descending order, or null if all are STEPS
    ORDER = 4  # the sequence that each of those lengths belongs to, or null if they are in order
    OFFSETS = 5  # for packed data, the row at which each time begins; else null
    TAPE = 6
    # From here: (address, time stride, batch stride) of each of the driver's `tensors`; then (address, batch
    # stride) of each state at the start and at the end; then the tape's row at which each worker begins.
    TENSORS = 7


class SequenceDriver(Driver):
    def __init__(self, program: Program, schedule: Schedule, target: Target, backward: bool) -> None:
        # Small weights leave room in the first cache for a small tile. Large ones are fetched once for many rows.
        # The tape lies in the order of the tiles, so this depends on nothing that differs between the two passes.
        self.tile_rows = 24 if sum(rows * columns for rows, columns in program.weight_shapes) <= 8192 else 48
        super().__init__(program, schedule, target, backward)

        def named(kind: str, widths: Sequence[int]) -> dict[str, int]:
            return {f"{kind}{k}": width for k, width in enumerate(widths)}

        inputs, constants, _ = program.signature
        if backward:
            self.written = named("d_input", inputs)
            self.series = self.written | named("d_output", program.output_widths) | named("input", inputs)
        else:
            self.written = named("output", program.output_widths)
            self.series = named("input", inputs) | self.written
        self.tensors = [*self.series, *named("constant", constants)]
        self.states = len({slot.state for slot in schedule.slots})

    def rows_of(self, record: str) -> int:
        return _WAITING_ROWS if record == DELTAS else self.tile_rows

    def work(self, code: Code, call: Val, worker: Val, packed: Val, sums: Val, memory: Val) -> None:
        _Worker(self, code, call, worker, packed, sums, memory).run()


class _Worker:
    def __init__(
        self, driver: SequenceDriver, code: Code, call: Val, worker: Val, packed: Val, sums: Val, memory: Val
    ) -> None:
        self.driver, self.code, self.schedule = driver, code, driver.schedule
        self.packed, self.sums = packed, sums
        self.fields = fields = driver.fields(call)
        self.records = {name: memory + start for name, start in driver.starts.items()}
        self.before, self.after = Variable(self.records[BEFORE]), Variable(self.records[AFTER])
        self.sequences, self.lengths, self.times = (code.stack(INT, driver.tile_rows) for _ in range(3))
        self.state_fields = Field.TENSORS + 3 * len(driver.tensors)
        self.tape_row = Variable(fields.read(worker + (self.state_fields + 4 * driver.states)))
        self.waiting = Variable(code.integer(0))
        self.tensors = {
            name: (fields.read(at, POINTER), fields.read(at + 1), fields.read(at + 2))
            for name, at in zip(driver.tensors, range(Field.TENSORS, self.state_fields, 3), strict=True)
        }

        # Sequences of unequal length are dealt out in turn, to even the work. Otherwise each takes a block.
        batch, workers = fields.read(Field.BATCH), call.read(Header.WORKERS)
        ragged = fields.read(Field.LENGTHS) > 0
        self.count = (batch - worker + workers - 1) // workers
        block_start = worker * (batch // workers) + worker.at_most(batch - batch // workers * workers)
        self.first = ragged.select(worker, block_start)
        self.spacing = ragged.select(workers, 1)

    def run(self) -> None:
        code, rows = self.code, self.driver.tile_rows
        tiles = (self.count + (rows - 1)) // rows
        with code.loop(0, tiles) as turn:
            start = (tiles - 1 - turn if self.driver.backward else turn) * rows
            count = (self.count - start).at_most(rows)
            with code.loop(0, count) as row:
                rank = self.first + (start + row) * self.spacing
                self.sequences.write(row, self._look_up(Field.ORDER, rank, rank))
                self.lengths.write(row, self._look_up(Field.LENGTHS, rank, self.fields.read(Field.STEPS)))
            (self._backward if self.driver.backward else self._forward)(count)
        if self.schedule.d_weights:
            self._flush()

    def _forward(self, count: Val) -> None:
        code = self.code
        with code.loop(0, count) as row:
            self._move_state(row, finished=False)
        running = Variable(count)

        def one_has_ended() -> Val:
            return (running.get() > 0) & (self.lengths.read((running.get() - 1).at_least(0)) <= step)

        with code.loop(0, self.lengths.read(0) + 1) as step:
            with code.repeat(one_has_ended):
                running.set(running.get() - 1)
                self._move_state(running.get(), finished=True)
            self._step(step, running.get())
            self.tape_row.set(self.tape_row.get() + running.get())

    def _backward(self, count: Val) -> None:
        code = self.code
        running = Variable(code.integer(0))
        longest = self.lengths.read(0)

        def one_joins() -> Val:
            return (running.get() < count) & (self.lengths.read(running.get().at_most(count - 1)) > step)

        with code.loop(0, longest + 1) as back:
            step = longest - 1 - back  # ends at −1, where the empty sequences join
            with code.repeat(one_joins):
                self._move_state(running.get(), finished=False)
                running.set(running.get() + 1)
            with code.when(step >= 0):
                if self.schedule.d_weights:
                    with code.when(self.waiting.get() + running.get() > _WAITING_ROWS):
                        self._flush()
                    self.waiting.set(self.waiting.get() + running.get())
                self.tape_row.set(self.tape_row.get() - running.get())
                self._step(step, running.get())
        with code.loop(0, count) as row:
            self._move_state(row, finished=True)

    def _step(self, step: Val, count: Val) -> None:
        with self.code.loop(0, count) as row:
            self.times.write(row, self._time(row, step))
        self._tile(count).step(partial(self._prefetch, step, count))
        before = self.before.get()
        self.before.set(self.after.get())
        self.after.set(before)

    def _time(self, row: Val, step: Val) -> Val:
        reverse = self.fields.read(Field.REVERSE) > 0
        time = reverse.select(self.lengths.read(row) - 1 - step, step)
        return self._look_up(Field.OFFSETS, time, time)

    def _prefetch(self, step: Val, count: Val, part: int, parts: int) -> None:
        """Ask for some rows of the next step. It jumps in the tensors, which the hardware does not foresee."""
        code, backward = self.code, self.driver.backward
        ahead, stride = -1 if backward else 1, self.schedule.records[TAPE].stride
        tape = self.fields.read(Field.TAPE, POINTER) + (self.tape_row.get() + count * ahead) * stride
        with code.loop(count * part // parts, count * (part + 1) // parts) as row:
            with code.loop(0, stride, LINE) as column:
                code.prefetch(tape + (row * stride + column), write=not backward)
            time = self._time(row, (step + ahead).at_least(0).at_most(self.lengths.read(row) - 1))
            for name, width in self.driver.series.items():
                start = self._tensor_row(name, row, time)
                with code.loop(0, width, LINE) as column:
                    code.prefetch(start + column, write=name in self.driver.written)

    def _flush(self) -> None:
        self._tile(self.waiting.get()).add_weight_gradients()
        self.waiting.set(self.code.integer(0))

    def _tile(self, count: Val) -> Tile:
        strides = {name: record.stride for name, record in self.schedule.records.items()}
        records = {SCRATCH: self.records[SCRATCH], BEFORE: self.before.get(), AFTER: self.after.get()}
        records[TAPE] = self.fields.read(Field.TAPE, POINTER) + self.tape_row.get() * strides[TAPE]
        if DELTAS in strides:  # filled from the end, in step with the tape
            records[DELTAS] = self.records[DELTAS] + (_WAITING_ROWS - self.waiting.get()) * strides[DELTAS]
        layout = self.driver.layout
        return Tile(
            self.code, self.schedule, layout, self.packed, self.sums, count, records, self._tensor_row
        )

    def _tensor_row(self, name: str, row: Val, time: Val | None = None) -> Val:
        start, time_stride, batch_stride = self.tensors[name]
        time = self.times.read(row) if time is None else time
        return start + (time * time_stride + self.sequences.read(row) * batch_stride)

    def _move_state(self, row: Val, finished: bool) -> None:
        code = self.code
        record = self.before.get() + row * self.schedule.records[BEFORE].stride
        for slot in self.schedule.slots:
            at = self.state_fields + 2 * (slot.state + finished * self.driver.states)
            tensor = self.fields.read(at, POINTER) + (
                self.sequences.read(row) * self.fields.read(at + 1) + slot.start
            )
            for column, count in code.runs(slot.width, code.lanes):
                if finished:
                    code.store(tensor + column, code.load(record + slot.column + column), count)
                else:
                    code.store(record + slot.column + column, code.load(tensor + column, count))

    def _look_up(self, table: Field, index: Val, default: Val) -> Val:
        result = Variable(default)
        with self.code.when(self.fields.read(table) > 0):
            result.set(self.fields.read(table, POINTER).read(index))
        return result.get()
