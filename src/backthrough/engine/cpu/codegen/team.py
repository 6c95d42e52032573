"""A team is PyTorch's threads at work on one job. They never wait for each other, but only all return.

No thread may spin on another, as `torch_parallel_for` may run them one after the other.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from llvmlite import ir

from backthrough.engine.cpu.codegen.builder import I32, INT, POINTER, Code, Number, Val

PARALLEL_FOR = ir.FunctionType(I32, [INT, INT, INT, POINTER, POINTER]).as_pointer()


class Order(IntEnum):
    """A job's parts run at once, except in a trial, where the calling thread does them in turn."""

    AT_ONCE = 0
    FIRST_TO_LAST = 1
    LAST_TO_FIRST = 2


class Share(NamedTuple):
    """One thread does part number `part` of so many `parts`."""

    part: Val
    parts: Val

    @staticmethod
    def at_turn(turn: Val, parts: Val, order: Val) -> "Share":
        return Share(order.equals(Order.LAST_TO_FIRST).select(parts - 1 - turn, turn), parts)

    def span(self, count: Number) -> tuple[Val, Val]:
        return self.part * count // self.parts, (self.part + 1) * count // self.parts


@contextmanager
def taken_by(share: Share | None, item: Number) -> Iterator[None]:
    """Emit the block for the one thread to which this item falls. Items are dealt out in turn."""
    if share is None:
        yield
        return
    with share.part.code.when((share.part.code.integer(item) % share.parts).equals(share.part)):
        yield


class Team(NamedTuple):
    parallel_for: Val  # It is the address of torch_parallel_for.
    size: Val
    order: Val

    @contextmanager
    def sharing(self, worth: Val | bool = True) -> Iterator[Share]:
        """Emit the block as each thread's share. Where that is not `worth` a thread, the caller does it all."""
        code = self.size.code
        parts = (
            worth.select(self.size, 1) if isinstance(worth, Val) else self.size if worth else code.integer(1)
        )
        with (
            code.closure() as (task, captured, begin, end),
            _denormals_flushed(code),
            code.loop(begin, end) as turn,
        ):
            yield Share.at_turn(turn, parts, self.order)
        at_once = (parts > 1) & self.order.equals(Order.AT_ONCE)
        with code.when(at_once):
            arguments = [code.integer(0), parts, code.integer(1), task, captured]
            code.emit("call", self.parallel_for, arguments)
        with code.when(at_once ^ 1):
            code.emit("call", task, [code.integer(0), parts, captured])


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
