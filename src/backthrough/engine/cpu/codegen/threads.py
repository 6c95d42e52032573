"""Every kernel packs the weights, runs its driver's workers on PyTorch's threads, and adds up their sums.

A kernel is `void run(int64 *call)`. The array starts with the fields of `Header`; the driver's own follow.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from backthrough.engine.cpu.codegen.builder import POINTER, Code, Module, Val
from backthrough.engine.cpu.codegen.copying import clear, copy
from backthrough.engine.cpu.codegen.products import Rows
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.team import PARALLEL_FOR, Team
from backthrough.engine.cpu.codegen.weights import WORTH_A_THREAD, WeightLayout
from backthrough.engine.cpu.schedule import LINE, Schedule
from backthrough.engine.ir.graph import Program

ENTRY = "run"


class Header(IntEnum):
    PARALLEL_FOR = 0  # the address of torch_parallel_for
    THREADS = 1
    WORKERS = (
        2  # So many threads take rows of their own. If that is one, it may share its products with the rest.
    )
    WORKSPACE = 3  # the packed weights, then each worker's sums and private memory
    ORDER = 4
    WEIGHTS = 5  # from here: each weight's address, then each gradient's


def team_of(call: Val) -> Team:
    return Team(
        call.read(Header.PARALLEL_FOR, PARALLEL_FOR), call.read(Header.THREADS), call.read(Header.ORDER)
    )


class Forward(NamedTuple):
    saving: bool


class Backward(NamedTuple):
    for_rows: tuple[bool, ...]  # These say which inputs, and then which constants, get a gradient.
    for_weights: bool


Variant = Forward | Backward


class Driver(ABC):
    """A driver decides which rows each worker takes through the step, and in what order."""

    def __init__(self, program: Program, schedules: Sequence[Schedule], target: Target) -> None:
        self.program, self.target = program, target
        self.layout = WeightLayout(schedules, program.weight_shapes, target)
        self.private = 0  # This many floats are a worker's own.

    def reserve(self, schedule: Schedule, rows: Mapping[str, int]) -> dict[str, int]:
        """Give each of these records that many rows of a worker's private memory, and return where they begin."""
        starts = {}
        for name in rows:
            starts[name] = self.private
            self.private += schedule.records[name].stride * rows[name]
        return starts

    @abstractmethod
    def work(self, code: Code, call: Val, worker: Val, packed: Val, sums: Val, memory: Val) -> None:
        """Emit one worker's job. `memory` is its private memory."""

    def rounds(self, code: Code, call: Val, work: Callable[[Val], None]) -> None:
        """Emit a loop here if workers must meet. `work(n)` emits the job of worker n."""
        with team_of(call)._replace(size=call.read(Header.WORKERS)).sharing() as share:
            work(share.part)

    def fields(self, call: Val) -> Val:
        return call.skip(Header.WEIGHTS + 2 * len(self.layout.shapes))

    def workspace_size(self, workers: int) -> int:
        return self.layout.packed_size + workers * (self.layout.sums_size + self.private)

    def emit(self) -> Module:
        module = Module(self.target)
        module.function(ENTRY, [POINTER], partial(_run, self))
        return module


def _run(driver: Driver, code: Code, call: Val) -> None:
    layout, workers, team = driver.layout, call.read(Header.WORKERS), team_of(call)
    packed, weights = call.read(Header.WORKSPACE, POINTER), call.skip(Header.WEIGHTS)
    stride = layout.sums_size + driver.private
    sums, lines = packed + layout.packed_size, layout.sums_size // LINE

    def work(worker: Val) -> None:
        own = sums + worker * stride
        driver.work(code, call, worker, packed, own, own + layout.sums_size)

    others_sums = (workers - 1) * layout.sums_size
    with team.sharing(others_sums + layout.packed_size > WORTH_A_THREAD) as share:
        for node in layout.packed:
            layout.pack(code, node, weights, packed, share)
        first, last = share.span(lines)
        with code.loop(0, workers) as worker:
            clear(code, sums + (worker * stride + first * LINE), (last - first) * LINE)
    driver.rounds(code, call, work)
    if layout.d_weights:
        # The sums are added in the workers' order, so that the result does not depend on timing.
        with code.when(workers > 1), team.sharing(others_sums > WORTH_A_THREAD) as share:
            first, last = share.span(lines)
            into, others = Rows(sums + first * LINE, 0), Rows(sums + (first * LINE + stride), stride)
            copy(code, into, others, workers - 1, (last - first) * LINE, add=True)
        layout.unpack_gradients(code, sums, weights.skip(len(layout.shapes)), team)
