"""A crew is a team that stays together for many small jobs, each of which would not pay for waking it.

The first thread to arrive leads, and each later one serves a desk. The leader posts a part of a job at each desk, and
takes back any that nobody has begun. So a thread only ever waits for one that is known to run, and the parts, and
with them the results, are the same however many threads turn up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import partial
from typing import NamedTuple

from llvmlite import ir

from backthrough.engine.cpu.codegen.builder import I32, INT, POINTER, Code, Val
from backthrough.engine.cpu.codegen.team import Share, Team

_MOST_THREADS = 64
_DESK = 16  # Each has so many integers, which is two cache lines, as some processors fetch them in pairs.
_TASK = ir.FunctionType(ir.VoidType(), [INT, INT, POINTER]).as_pointer()


class _State(IntEnum):
    IDLE = 0
    POSTED = 1
    TAKEN = 2
    DISMISSED = 3


class _Desk(NamedTuple):
    """A desk holds its state, then a task and what that has captured. The leader's counts the threads that came."""

    address: Val
    number: Val

    def holds(self, state: _State) -> Val:
        return self.address.code.emit("load_atomic", self.address, "acquire", 8, typ=INT).equals(state)

    def set(self, state: _State) -> None:
        code = self.address.code
        # llvmlite stores atomically only through a pointer that has a type.
        typed = self.address.cast("ptrtoint", INT).cast("inttoptr", INT.as_pointer())
        code.emit("store_atomic", code.integer(state), typed, "release", 8)

    def post(self, task: Val, captured: Val) -> None:
        self.address.write(1, task)
        self.address.write(2, captured)
        self.set(_State.POSTED)

    def work_if_posted(self) -> None:
        code = self.address.code
        with code.when(self.holds(_State.POSTED)):
            states = code.integer(_State.POSTED), code.integer(_State.TAKEN)
            exchange = code.emit("cmpxchg", self.address, *states, "acquire", "acquire")
            with code.when(code.emit("extract_value", exchange, 1)):
                arguments = [self.number, self.number + 1, self.address.read(2, POINTER)]
                code.emit("call", self.address.read(1, _TASK), arguments)
                self.set(_State.IDLE)


class Crew(NamedTuple):
    desks: Val
    size: Val
    order: Val

    @contextmanager
    def sharing(self, worth: Val) -> Iterator[Share]:
        """Emit the block as each thread's share, for as many threads as it is `worth`."""
        code, parts = self.size.code, worth.at_most(self.size).at_least(1)
        with code.closure() as (task, captured, turn, _):
            yield Share.at_turn(turn, parts, self.order)
        for desk in self._each_desk(parts):
            desk.post(task, captured)
        code.emit("call", task, [code.integer(0), code.integer(1), captured])
        for desk in self._each_desk(parts):
            desk.work_if_posted()
        for desk in self._each_desk(parts):
            with code.repeat(partial(desk.holds, _State.TAKEN)):
                _pause(code)

    def _each_desk(self, count: Val) -> Iterator[_Desk]:
        with self.size.code.loop(1, count) as number:
            yield _Desk(self.desks.skip(number * _DESK), number)


@contextmanager
def assembled(team: Team) -> Iterator[Crew]:
    """Emit the block as the leader's work."""
    code, size = team.size.code, team.size.at_most(_MOST_THREADS)
    crew = Crew(code.stack(INT, _MOST_THREADS * _DESK), size, team.order)
    crew.desks.write(0, code.integer(0))
    for desk in crew._each_desk(size):
        desk.set(_State.IDLE)
    with team._replace(size=size).sharing():
        number = code.emit("atomic_rmw", "add", crew.desks, code.integer(1), "monotonic")
        with code.when(number > 0):
            desk = _Desk(crew.desks.skip(number * _DESK), number)
            with code.repeat(lambda: desk.holds(_State.DISMISSED) ^ 1):
                desk.work_if_posted()
                _pause(code)
        with code.when(number.equals(0)):
            yield crew
            for desk in crew._each_desk(size):
                desk.set(_State.DISMISSED)


def _pause(code: Code) -> None:
    if code.target.is_x86:
        code.intrinsic("llvm.x86.sse2.pause", None)
    elif code.target.is_arm:
        code.intrinsic("llvm.aarch64.hint", None, code.constant(1, I32))  # YIELD
