"""Every kernel packs the weights, runs its driver's workers on PyTorch's threads, and adds up their sums.

A kernel is `void run(int64 *call)`. The array starts with the fields of `Header`; the driver's own follow.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from backthrough.engine.cpu.codegen.builder import I32, INT, POINTER, Code, Module, Number, Val
from backthrough.engine.cpu.codegen.copying import clear, copy
from backthrough.engine.cpu.codegen.products import Rows
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.weights import WeightLayout
from backthrough.engine.cpu.schedule import LINE, Schedule
from backthrough.engine.ir.graph import Program

ENTRY = "run"
_WORTH_A_THREAD = 1 << 15  # floats to copy


class Header(IntEnum):
    PARALLEL_FOR = 0  # the address of torch_parallel_for
    WORKERS = 1
    WORKSPACE = 2  # the packed weights, then each worker's sums and private memory
    WEIGHTS = 3  # from here: each weight's address, then each gradient's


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

    def rounds(self, code: Code, call: Val, run_round: Callable[[Number], None]) -> None:
        """Emit a loop here if workers must meet. `run_round(n)` runs the first n workers and waits for them."""
        run_round(call.read(Header.WORKERS))

    def fields(self, call: Val) -> Val:
        return call + 2 * (Header.WEIGHTS + 2 * len(self.layout.shapes))

    def workspace_size(self, workers: int) -> int:
        return self.layout.packed_size + workers * (self.layout.sums_size + self.private)

    def emit(self) -> Module:
        module = Module(self.target)
        _emit_kernel(module, self)
        return module


def _emit_kernel(module: Module, driver: Driver) -> None:
    layout = driver.layout
    share = layout.sums_size + driver.private

    def sums_of(call: Val, worker: Number) -> Val:
        return call.read(Header.WORKSPACE, POINTER) + (layout.packed_size + worker * share)

    def pack(code: Code, begin: Val, end: Val, call: Val) -> None:
        for job, node in enumerate(layout.packed):
            with code.when((begin <= job) & (end > job)):
                layout.pack(code, node, call + 2 * Header.WEIGHTS, call.read(Header.WORKSPACE, POINTER))

    def clear_sums(code: Code, begin: Val, end: Val, call: Val) -> None:
        with code.loop(begin, end) as worker:
            clear(code, sums_of(call, worker), layout.sums_size)

    def run_workers(code: Code, begin: Val, end: Val, call: Val) -> None:
        with _denormals_flushed(code), code.loop(begin, end) as worker:
            sums = sums_of(call, worker)
            driver.work(
                code, call, worker, call.read(Header.WORKSPACE, POINTER), sums, sums + layout.sums_size
            )

    def add_sums(code: Code, begin: Val, end: Val, call: Val) -> None:
        # In the workers' order, so that the result does not depend on timing.
        first, others = Rows(sums_of(call, 0) + begin * LINE, 0), Rows(sums_of(call, 1) + begin * LINE, share)
        copy(code, first, others, call.read(Header.WORKERS) - 1, (end - begin) * LINE, add=True)

    def run(code: Code, call: Val) -> None:
        jobs = len(layout.packed)
        _parallel_for(code, call, pack, jobs, 1 if layout.packed_size > _WORTH_A_THREAD else jobs + 1)
        if layout.d_weights:
            _parallel_for(code, call, clear_sums, call.read(Header.WORKERS), 1)
        driver.rounds(code, call, lambda workers: _parallel_for(code, call, run_workers, workers, 1))
        if layout.d_weights:
            _parallel_for(code, call, add_sums, layout.sums_size // LINE, _WORTH_A_THREAD // LINE)
            layout.unpack_gradients(code, sums_of(call, 0), call + 2 * (Header.WEIGHTS + len(layout.shapes)))

    module.function(ENTRY, [POINTER], run)


def _parallel_for(code: Code, call: Val, body: Callable[..., None], count: Number, grain: int) -> None:
    task = code.module.function((body,), [INT, INT, POINTER], body)
    signature = ir.FunctionType(I32, [INT, INT, INT, task.type, POINTER])
    parallel_for = call.read(Header.PARALLEL_FOR, signature.as_pointer())
    code.emit("call", parallel_for, [*(code.integer(n).raw for n in (0, count, grain)), task, call.raw])


@contextmanager
def _denormals_flushed(code: Code) -> Iterator[None]:
    """Vanishing gradients pass through the denormal range, where many processors are a hundred times slower."""
    if code.target.is_x86:
        before, during = code.stack(I32), code.stack(I32)
        code.intrinsic("llvm.x86.sse.stmxcsr", None, before)
        code.emit("store", code.emit("load", before, typ=I32) | 0x8040, during)  # FTZ and DAZ
        code.intrinsic("llvm.x86.sse.ldmxcsr", None, during)
        yield
        code.intrinsic("llvm.x86.sse.ldmxcsr", None, before)
    elif code.target.is_arm:
        before = code.intrinsic("llvm.aarch64.get.fpcr", INT)
        code.intrinsic("llvm.aarch64.set.fpcr", None, before | (1 << 24))  # FZ
        yield
        code.intrinsic("llvm.aarch64.set.fpcr", None, before)
    else:
        yield
