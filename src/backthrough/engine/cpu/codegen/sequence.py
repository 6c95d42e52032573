"""This driver runs a step along time. A worker takes a tile of sequences through all steps, with no barrier.

Sequences come longest first, so those still running are the first rows of the tile. The forward pass appends a
record to the tape for each row of each step; the backward pass consumes the tape from its end.

A large state costs more to save than to compute. Then the tape holds only the states at the start of each segment of
steps, and the backward pass runs each segment forwards again, onto a short tape of its own that stays in the cache.

Large products with the input do not need the state. They are made for many steps at once, ahead of those steps, and
their gradients behind them, so that their weights are fetched once for many rows however small the batch.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from enum import IntEnum
from functools import partial

from backthrough.engine.cpu.codegen.builder import INT, POINTER, Code, Val, Variable
from backthrough.engine.cpu.codegen.copying import copy
from backthrough.engine.cpu.codegen.crew import Crew, assembled
from backthrough.engine.cpu.codegen.products import Rows
from backthrough.engine.cpu.codegen.step import Tile, Wanted
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.threads import Backward, Driver, Header, Variant, team_of
from backthrough.engine.cpu.schedule import (
    AFTER,
    AHEAD,
    BEFORE,
    DELTAS,
    SCRATCH,
    TAPE,
    Schedule,
    schedule_backward,
    schedule_forward,
)
from backthrough.engine.cpu.tiling import Tiling
from backthrough.engine.ir.derive import Derivative
from backthrough.engine.ir.graph import Program

WAITING_ROWS = 144  # Rows of several steps are gathered until a product over them is long enough to pay.


class Field(IntEnum):
    BATCH = 0
    STEPS = 1
    REVERSE = 2
    LENGTHS = 3  # in descending order, or null if all are STEPS
    ORDER = 4  # the sequence that each of those lengths belongs to, or null if they are in order
    OFFSETS = 5  # for packed data, the row at which each time begins; else null
    TAPE = 6
    # From here: (address, time stride, batch stride) of each of the driver's `tensors`, and of each state at the
    # start and at the end; then the tape's row at which each worker begins. Only a series moves with time.
    TENSORS = 7


class SequenceDriver(Driver):
    def __init__(
        self, tiling: Tiling, program: Program, derivative: Derivative, target: Target, variant: Variant
    ) -> None:
        def named(kind: str, widths: Sequence[int]) -> dict[str, int]:
            return {f"{kind}{k}": width for k, width in enumerate(widths)}

        inputs, constants, _ = program.signature
        self.tiling, self.backward = tiling, isinstance(variant, Backward)
        if isinstance(variant, Backward):
            self.segment = tiling.segment
            self.schedules = schedule_backward(
                derivative, target.lanes, *variant, deferring=bool(tiling.hoisted), shared=tiling.shared
            )
            if self.segment:
                self.schedules += schedule_forward(program, derivative.saved, target.lanes, outputs=False)
            self.written = named("d_input", inputs)
            self.series = self.written | named("d_output", program.output_widths) | named("input", inputs)
            self.tensors = [*self.series, *named("constant", constants), *named("d_constant", constants)]
            for name, wanted in zip(self.written, variant.for_rows, strict=False):
                if not wanted:
                    del self.series[name]
        else:
            self.segment = tiling.segment if variant.saving else 0
            saved = derivative.saved if variant.saving and not self.segment else ()
            self.schedules = schedule_forward(program, saved, target.lanes, hoisted=tiling.hoisted)
            self.written = named("output", program.output_widths)
            self.series = named("input", inputs) | self.written
            self.tensors = [*self.series, *named("constant", constants)]
        super().__init__(program, self.schedules, target)
        rows = dict.fromkeys((BEFORE, AFTER, SCRATCH), tiling.rows)
        first = rows | {DELTAS if self.backward else AHEAD: WAITING_ROWS}
        # A second schedule replays a segment, or else makes the hoisted products or their gradients.
        second = (
            rows | {TAPE: tiling.rows * self.segment} if self.segment else dict.fromkeys(rows, WAITING_ROWS)
        )
        self.starts = list(map(self.reserve, self.schedules, [first, second]))

    def work(self, code: Code, call: Val, worker: Val, packed: Val, sums: Val, memory: Val) -> None:
        team = team_of(call)
        team = team._replace(size=(call.read(Header.WORKERS) > 1).select(1, team.size))
        with assembled(team) if self.tiling.shared else nullcontext() as crew:
            _Worker(self, call, worker, packed, sums, memory, crew).run()


class _Pass:
    """A pass holds where one schedule's records are in a worker's memory."""

    def __init__(self, schedule: Schedule, starts: dict[str, int], memory: Val) -> None:
        self.schedule = schedule
        self.records = {name: memory + start for name, start in starts.items()}
        self.before, self.after = Variable(self.records[BEFORE]), Variable(self.records[AFTER])
        self.state_stride = schedule.records[BEFORE].stride


class _Worker:
    def __init__(
        self,
        driver: SequenceDriver,
        call: Val,
        worker: Val,
        packed: Val,
        sums: Val,
        memory: Val,
        crew: Crew | None,
    ) -> None:
        self.driver, self.crew = driver, crew
        self.code = code = call.code
        self.packed, self.sums = packed, sums
        self.fields = fields = driver.fields(call)
        self.passes = [_Pass(*each, memory) for each in zip(driver.schedules, driver.starts, strict=True)]
        self.main, self.schedule = self.passes[0], driver.schedules[0]
        self.sequences, self.lengths, self.times = (code.stack(INT, driver.tiling.rows) for _ in range(3))
        self.hoisted = self.passes[1] if len(self.passes) > 1 and not driver.segment else None
        self.waiting_sequences, self.waiting_times = (code.stack(INT, WAITING_ROWS) for _ in range(2))
        # The matrices' gradients are most of the backward pass's products, so the tape is fetched during those.
        self.fetches_in_flush = bool(self.schedule.late_sums)
        self.state_fields = Field.TENSORS + 3 * len(driver.tensors)
        first_row = fields.read(worker + (self.state_fields + 6 * len(self.schedule.states)))
        self.checkpoints = Variable(fields.read(Field.TAPE, POINTER) + first_row * driver.tiling.tape_width)
        self.tape, self.tape_stride = Variable(self.checkpoints.get()), self.schedule.records[TAPE].stride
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
        code, rows = self.code, self.driver.tiling.rows
        tiles = (self.count + (rows - 1)) // rows
        with code.loop(0, tiles) as turn:
            start = (tiles - 1 - turn if self.driver.backward else turn) * rows
            count = (self.count - start).at_most(rows)
            with code.loop(0, count) as row:
                rank = self.first + (start + row) * self.spacing
                self.sequences.write(row, self._look_up(Field.ORDER, rank, rank))
                self.lengths.write(row, self._look_up(Field.LENGTHS, rank, self.fields.read(Field.STEPS)))
            (self._backward if self.driver.backward else self._forward)(count)
        if self.driver.backward:
            self._flush()

    def _forward(self, count: Val) -> None:
        code = self.code
        with code.loop(0, count) as row:
            self._move_state(row, finished=False)
        running, ready_until = Variable(count), Variable(code.integer(0))

        def one_has_ended() -> Val:
            return (running.get() > 0) & (self.lengths.read((running.get() - 1).at_least(0)) <= step)

        with code.loop(0, self.lengths.read(0) + 1) as step:
            with code.repeat(one_has_ended):
                running.set(running.get() - 1)
                self._move_state(running.get(), finished=True)
            if segment := self.driver.segment:
                with code.when((step // segment * segment).equals(step)):
                    self._copy_states(self.checkpoints.get(), self.main.before.get(), running.get())
                    self.checkpoints.set(self.checkpoints.get() + running.get() * self.main.state_stride)
            if self.hoisted:
                with code.when(step.equals(ready_until.get()) & (running.get() > 0)):
                    ready_until.set(step + code.integer(WAITING_ROWS) // running.get())
                    self._work_ahead(self.hoisted, step, ready_until.get(), running.get())
            self._step(self.main, step, running.get())
            self.tape.set(self.tape.get() + running.get() * self.tape_stride)
            if self.hoisted:
                self.waiting.set(self.waiting.get() + running.get())

    def _work_ahead(self, hoisted: _Pass, start: Val, stop: Val, count: Val) -> None:
        """Multiply the inputs of these steps, in the order in which the steps will want them."""
        code = self.code
        listed = Variable(code.integer(0))
        steps = code.loop(start, stop.at_most(self.lengths.read(0)))
        with steps as step, code.loop(0, count) as row, code.when(self.lengths.read(row) > step):
            self.waiting_times.write(listed.get(), self._time(row, step))
            self.waiting_sequences.write(listed.get(), self.sequences.read(row))
            listed.set(listed.get() + 1)
        self.waiting.set(code.integer(0))
        self._tile(hoisted, listed.get()).step()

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
                if segment := self.driver.segment:
                    start = step // segment * segment
                    with code.when(back.equals(0) | (start + (segment - 1)).equals(step)):
                        self._replay(start, step + 1, count)
                with code.when(self.waiting.get() + running.get() > WAITING_ROWS):
                    self._flush()
                self.waiting.set(self.waiting.get() + running.get())
                if self.hoisted:
                    with code.loop(0, running.get()) as row:
                        place = WAITING_ROWS - self.waiting.get() + row
                        self.waiting_times.write(place, self._time(row, step))
                        self.waiting_sequences.write(place, self.sequences.read(row))
                self.tape.set(self.tape.get() + running.get() * -self.tape_stride)
                self._step(self.main, step, running.get())
        with code.loop(0, count) as row:
            self._move_state(row, finished=True)

    def _replay(self, start: Val, stop: Val, count: Val) -> None:
        """Run a segment forwards from its checkpoint, onto the worker's own tape."""
        code, again = self.code, self.passes[1]
        self._flush()  # The waiting deltas need the tape that is about to be overwritten.
        self.tape.set(again.records[TAPE])
        running = Variable(count)
        with code.loop(start, stop) as step:
            with code.repeat(lambda: self.lengths.read(running.get() - 1) <= step):
                running.set(running.get() - 1)
            with code.when(step.equals(start)):
                self.checkpoints.set(self.checkpoints.get() + running.get() * -again.state_stride)
                self._copy_states(again.before.get(), self.checkpoints.get(), running.get())
            self._step(again, step, running.get())
            self.tape.set(self.tape.get() + running.get() * self.tape_stride)

    def _copy_states(self, into: Val, source: Val, count: Val) -> None:
        copy(self.code, Rows(into, 0), Rows(source, 0), 1, count * self.driver.tiling.tape_width)

    def _step(self, own: _Pass, step: Val, count: Val) -> None:
        with self.code.loop(0, count) as row:
            self.times.write(row, self._time(row, step))
        ahead = -1 if self.driver.backward and own is self.main else 1
        tile = self._tile(
            own, count, backwards=(step & 1).equals(1) if self.driver.tiling.alternates else None
        )
        wanted = None if self.fetches_in_flush else self._next_records(count)
        tile.step(partial(self._prefetch, step, ahead, count), wanted)
        before = own.before.get()
        own.before.set(own.after.get())
        own.after.set(before)

    def _time(self, row: Val, step: Val) -> Val:
        reverse = self.fields.read(Field.REVERSE) > 0
        time = reverse.select(self.lengths.read(row) - 1 - step, step)
        return self._look_up(Field.OFFSETS, time, time)

    def _prefetch(self, step: Val, ahead: int, count: Val, part: int, parts: int) -> None:
        """Ask for some rows of the next step. It jumps in the tensors, which the hardware does not foresee."""
        code = self.code
        with code.loop(count * part // parts, count * (part + 1) // parts) as row:
            time = self._time(row, (step + ahead).at_least(0).at_most(self.lengths.read(row) - 1))
            for name, width in self.driver.series.items():
                start = self._tensor_row(name, self.sequences.read(row), time)
                with code.loop(0, width, code.line) as column:
                    code.prefetch(start + column, write=name in self.driver.written)

    def _next_records(self, count: Val) -> Wanted | None:
        if self.driver.segment or not self.tape_stride:
            return None
        stride = -self.tape_stride if self.driver.backward else self.tape_stride
        return Wanted(
            Rows(self.tape.get() + count * stride, self.tape_stride), written=not self.driver.backward
        )

    def _flush(self) -> None:
        if self.fetches_in_flush:
            self._tile(self.main, self.waiting.get()).add_weight_gradients(
                self._next_records(self.waiting.get())
            )
        if self.hoisted:
            self._tile(self.hoisted, self.waiting.get()).step()
        self.waiting.set(self.code.integer(0))

    def _tile(self, own: _Pass, count: Val, backwards: Val | None = None) -> Tile:
        records = own.records | {BEFORE: own.before.get(), AFTER: own.after.get(), TAPE: self.tape.get()}
        # Deltas are filled in from the end, in step with the tape. Hoisted products are used up from the start.
        backward = self.driver.backward
        space, first = (
            (DELTAS, WAITING_ROWS - self.waiting.get()) if backward else (AHEAD, self.waiting.get())
        )
        if space in own.schedule.records:
            records[space] = self.main.records[space] + first * own.schedule.records[space].stride

        def tensor_row(name: str, row: Val) -> Val:
            if own is self.hoisted:
                row += first
                return self._tensor_row(name, self.waiting_sequences.read(row), self.waiting_times.read(row))
            return self._tensor_row(name, self.sequences.read(row), self.times.read(row))

        layout = self.driver.layout
        return Tile(
            self.code,
            own.schedule,
            layout,
            self.packed,
            self.sums,
            count,
            records,
            tensor_row,
            self.crew,
            backwards,
        )

    def _tensor_row(self, name: str, sequence: Val, time: Val) -> Val:
        start, time_stride, batch_stride = self.tensors[name]
        row = start + sequence * batch_stride
        return row + time * time_stride if name in self.driver.series else row

    def _move_state(self, row: Val, finished: bool) -> None:
        code, states = self.code, self.schedule.states
        for k, state in enumerate(states):
            record = self.main.before.get() + (
                row * self.main.state_stride + self.schedule.origins[state].column
            )
            at = self.state_fields + 3 * (k + finished * len(states))
            tensor = self.fields.read(at, POINTER) + self.sequences.read(row) * self.fields.read(at + 2)
            for column, count in code.runs(state.width, code.lanes):
                if finished:
                    code.store(tensor + column, code.load(record + column), count)
                else:
                    code.store(record + column, code.load(tensor + column, count))

    def _look_up(self, table: Field, index: Val, default: Val) -> Val:
        result = Variable(default)
        with self.code.when(self.fields.read(table) > 0):
            result.set(self.fields.read(table, POINTER).read(index))
        return result.get()
