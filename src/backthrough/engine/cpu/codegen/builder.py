"""These classes add operators, loops and vector access to llvmlite's builder, so emitters read like their code."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

from backthrough.engine.cpu.codegen.target import Target

FLOAT, DOUBLE, BIT, I32, INT, POINTER = (
    ir.FloatType(),
    ir.DoubleType(),
    ir.IntType(1),
    ir.IntType(32),
    ir.IntType(64),
    ir.PointerType(),
)


_constants: dict[tuple[str, str], Any] = {}  # llvmlite is slow to build a constant, and slower to print it.


class Val:
    """A Val is an integer, a pointer to floats or a vector. Python numbers mix with it freely."""

    def __init__(self, code: "Code", raw: Any) -> None:
        self.code, self.raw = code, raw

    @property
    def is_float(self) -> bool:
        return bool(getattr(self.raw.type, "element", self.raw.type) in (FLOAT, DOUBLE))

    def like(self, other: "Number") -> "Val":
        return other if isinstance(other, Val) else self.code.constant(other, self.raw.type)

    def _binary(self, other: "Number", on_integers: str, on_floats: str = "") -> "Val":
        if self.is_float:
            # Fusing a multiplication into an addition is the only liberty taken with floats.
            return self.code.emit(on_floats, self, self.like(other), flags=("contract",))
        return self.code.emit(on_integers, self, self.like(other))

    def _compare(self, relation: str, other: "Number") -> "Val":
        return self.code.emit(
            "fcmp_ordered" if self.is_float else "icmp_signed", relation, self, self.like(other)
        )

    def __add__(self, other: "Number") -> "Val":
        if isinstance(self.raw.type, ir.PointerType):
            offset = [self.code.integer(other)]
            return self if other == 0 else self.code.emit("gep", self, offset, source_etype=self.code.real)
        return self._binary(other, "add", "fadd")

    def __sub__(self, other: "Number") -> "Val":
        return self._binary(other, "sub", "fsub")

    def __rsub__(self, other: float) -> "Val":
        return self.like(other) - self

    def __mul__(self, other: "Number") -> "Val":
        return self._binary(other, "mul", "fmul")

    def __truediv__(self, other: "Number") -> "Val":
        return self._binary(other, "", "fdiv")

    def __rtruediv__(self, other: float) -> "Val":
        return self.like(other) / self

    def __floordiv__(self, other: "Number") -> "Val":
        return self._binary(other, "sdiv")

    def __mod__(self, other: "Number") -> "Val":
        return self._binary(other, "srem")

    def __neg__(self) -> "Val":
        return self.code.emit("fneg" if self.is_float else "neg", self)

    def __and__(self, other: "Number") -> "Val":
        return self._binary(other, "and_")

    def __or__(self, other: "Number") -> "Val":
        return self._binary(other, "or_")

    def __xor__(self, other: "Number") -> "Val":
        return self._binary(other, "xor")

    def __lshift__(self, other: "Number") -> "Val":
        return self._binary(other, "shl")

    def __rshift__(self, other: "Number") -> "Val":
        return self._binary(other, "ashr")

    def __lt__(self, other: "Number") -> "Val":
        return self._compare("<", other)

    def __le__(self, other: "Number") -> "Val":
        return self._compare("<=", other)

    def __gt__(self, other: "Number") -> "Val":
        return self._compare(">", other)

    def __ge__(self, other: "Number") -> "Val":
        return self._compare(">=", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def equals(self, other: "Number") -> "Val":
        return self._compare("==", other)

    def select(self, if_true: "Number", if_false: "Number") -> "Val":
        model = if_true if isinstance(if_true, Val) else if_false
        assert isinstance(model, Val)
        return self.code.emit("select", self, model.like(if_true), model.like(if_false))

    def at_most(self, limit: "Number") -> "Val":
        """Take the minimum. NaN stays NaN."""
        return (self > limit).select(limit, self)

    def at_least(self, limit: "Number") -> "Val":
        return (self < limit).select(limit, self)

    def cast(self, how: str, element: Any) -> "Val":
        count = getattr(self.raw.type, "count", None)
        return self.code.emit(how, self, ir.VectorType(element, count) if count else element)

    def skip(self, count: "Number") -> "Val":
        """Move on by so many 64-bit integers or pointers."""
        return self.code.emit("gep", self, [self.code.integer(count)], source_etype=INT)

    def read(self, index: "Number" = 0, kind: Any = INT) -> "Val":
        """Load `self[index]` from an array of 64-bit integers or pointers."""
        return self.code.emit("load", self.skip(index), typ=kind)

    def write(self, index: "Number", value: "Val") -> None:
        self.code.emit("store", value, self.skip(index))


Number = Val | float


class Variable:
    """A variable holds a value that loops may change. LLVM moves it into a register."""

    def __init__(self, first: Val) -> None:
        self.code, self.kind = first.code, first.raw.type
        self.address = self.code.stack(self.kind)
        self.set(first)

    def get(self) -> Val:
        return self.code.emit("load", self.address, typ=self.kind)

    def set(self, value: Val) -> None:
        self.code.emit("store", value, self.address)


class Module:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.raw = ir.Module()
        self.raw.triple = target.triple
        self._functions: dict[Hashable, Any] = {}

    def declare(self, name: str, kinds: Sequence[Any], exported: bool) -> Any:
        function = ir.Function(self.raw, ir.FunctionType(ir.VoidType(), kinds), name)
        function.attributes.add("nounwind")
        if not exported:
            function.linkage = "internal"
            function.attributes.add("noinline")
        return function

    def function(self, key: Hashable, kinds: Sequence[Any], body: Callable[..., None]) -> Any:
        """Make the function that `body(code, *arguments)` emits, once for each key. A string key is exported."""
        if key not in self._functions:
            name = key if isinstance(key, str) else f"{body.__name__}{len(self._functions)}"
            function = self._functions[key] = self.declare(name, kinds, exported=isinstance(key, str))
            code = Code(self, function)
            body(code, *(Val(code, arg) for arg in function.args))
            code.builder.ret_void()
        return self._functions[key]


class Code:
    """This class emits the body of one function."""

    def __init__(self, module: Module, function: Any) -> None:
        self.module, self.target, self.lanes = module, module.target, module.target.lanes
        self.real, self.real_name = (DOUBLE, "f64") if self.target.doubles else (FLOAT, "f32")
        self.line = 64 // self.target.float_bytes  # floats in a cache line
        self._begin(function)
        # Within a closure, this gives its own copy of a value from the function around it.
        self._import: Callable[[Any], Any] = lambda raw: raw

    def _begin(self, function: Any) -> None:
        self._entry = ir.IRBuilder(function.append_basic_block())
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._entry.position_before(self._entry.branch(self.builder.block))

    def _raw(self, operand: Any) -> Any:
        if isinstance(operand, list):
            return list(map(self._raw, operand))
        return self._import(operand.raw) if isinstance(operand, Val) else operand

    def emit(self, instruction: str, *operands: Any, **options: Any) -> Val:
        return Val(self, getattr(self.builder, instruction)(*map(self._raw, operands), **options))

    @contextmanager
    def closure(self) -> Iterator[tuple[Val, Val, Val, Val]]:
        """Emit the block as `void task(begin, end, captured)`, which may read the values of this function.

        Yields the task, its last argument, and within it `begin` and `end`.
        """
        task = self.module.declare(f"task{len(self.module.raw.globals)}", [INT, INT, POINTER], exported=False)
        around, captured, copies = (
            (self._entry, self.builder, self._import),
            self.stack(INT),
            dict[Any, Any](),
        )

        def imported(raw: Any) -> Any:
            owner = raw.parent if isinstance(raw, ir.Argument) else getattr(raw, "function", task)
            if owner is not task and raw not in copies:
                place = self._entry.gep(task.args[2], [ir.Constant(INT, len(copies))], source_etype=INT)
                copies[raw] = self._entry.load(place, typ=raw.type)
            return raw if owner is task else copies[raw]

        self._begin(task)
        self._import = imported
        yield Val(self, task), captured, Val(self, task.args[0]), Val(self, task.args[1])
        self.builder.ret_void()
        self._entry, self.builder, self._import = around
        captured.raw.operands = (ir.Constant(INT, max(1, len(copies))),)
        for place, raw in enumerate(copies):
            captured.write(place, Val(self, raw))

    def constant(self, value: Any, kind: Any) -> Val:
        key = str(kind), repr(value)
        if key not in _constants:
            _constants[key] = ir.Constant(kind, value)
        return Val(self, _constants[key])

    def integer(self, value: Number) -> Val:
        return value if isinstance(value, Val) else self.constant(value, INT)

    def vector(self, value: float, lanes: int = 0) -> Val:
        return self.constant(float(value), ir.VectorType(self.real, lanes or self.lanes))

    def stack(self, kind: Any, count: int = 1) -> Val:
        address = self._entry.alloca(kind, count)
        address.type = POINTER
        return Val(self, address)

    def call(self, key: Hashable, body: Callable[..., None], *arguments: Number) -> None:
        raw = [self._raw(self.integer(argument)) for argument in arguments]
        self.builder.call(self.module.function(key, [each.type for each in raw], body), raw)

    def intrinsic(self, name: str, returns: Any, *arguments: Val) -> Val:
        raw = self._raw(list(arguments))
        signature = ir.FunctionType(returns or ir.VoidType(), [each.type for each in raw])
        declared = self.module.raw.globals.get(name) or ir.Function(self.module.raw, signature, name)
        return Val(self, self.builder.call(declared, raw))

    def when(self, condition: Val) -> AbstractContextManager[None]:
        block: AbstractContextManager[None] = self.builder.if_then(self._raw(condition))
        return block

    @contextmanager
    def repeat(self, condition: Callable[[], Val]) -> Iterator[None]:
        """The test is at the loop's end, and once before it. LLVM's pass for that is slow on many loops."""
        body, done = (self.builder.append_basic_block() for _ in range(2))
        self.builder.cbranch(condition().raw, body, done)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition().raw, body, done)
        self.builder.position_at_end(done)

    @contextmanager
    def loop(self, start: Number, stop: Number, step: Number = 1) -> Iterator[Val]:
        counter = Variable(self.integer(start))
        with self.repeat(lambda: counter.get() < stop):
            yield counter.get()
            counter.set(counter.get() + step)

    def runs(self, width: int, run: int) -> Iterator[tuple[Number, int]]:
        """Cover `width` with a loop over whole runs and then the rest. Yields each (start, length) to emit."""
        whole = width // run * run
        if whole > run:
            with self.loop(0, whole, run) as start:
                yield start, run
        elif whole:
            yield 0, run
        if whole < width:
            yield whole, width - whole

    def shuffle(self, left: Val, right: Val, lanes: Sequence[int]) -> Val:
        return self.emit(
            "shuffle_vector", left, right, self.constant(list(lanes), ir.VectorType(I32, len(lanes)))
        )

    def with_lane(self, vector: Val, lane: int, address: Val) -> Val:
        return self.emit(
            "insert_element", vector, self.emit("load", address, typ=self.real), ir.Constant(I32, lane)
        )

    def splat(self, scalar: Val, lanes: int = 0) -> Val:
        blank = self.constant(ir.Undefined, ir.VectorType(scalar.raw.type, lanes or self.lanes))
        first = self.emit("insert_element", blank, scalar, ir.Constant(I32, 0))
        return self.shuffle(first, blank, [0] * (lanes or self.lanes))

    def first_lanes(self, count: Number, lanes: int = 0) -> Val:
        lanes = lanes or self.lanes
        if not isinstance(count, Val):
            return self.constant([int(lane < count) for lane in range(lanes)], ir.VectorType(BIT, lanes))
        numbers = self.constant(list(range(lanes)), ir.VectorType(I32, lanes))
        return numbers < self.splat(count.cast("trunc", I32), lanes)

    def broadcast(self, address: Val, lanes: int = 0) -> Val:
        return self.splat(self.emit("load", address, typ=self.real), lanes)

    def load(self, address: Val, count: Number | None = None, lanes: int = 0) -> Val:
        """Load a vector, of which only the first `count` lanes touch memory."""
        zero = self.vector(0, lanes)
        kind = zero.raw.type
        if count is None or count == kind.count:
            return self.emit("load", address, typ=kind, align=4)
        mask = self.first_lanes(count, kind.count)
        return self.intrinsic(
            f"llvm.masked.load.v{kind.count}{self.real_name}.p0", kind, *self._unaligned(address), mask, zero
        )

    def store(self, address: Val, value: Val, count: Number | None = None) -> None:
        lanes = value.raw.type.count
        if count is None or count == lanes:
            self.emit("store", value, address, align=4)
        else:
            mask = self.first_lanes(count, lanes)
            self.intrinsic(
                f"llvm.masked.store.v{lanes}{self.real_name}.p0", None, value, *self._unaligned(address), mask
            )

    def _unaligned(self, address: Val) -> list[Val]:
        # LLVM 22 dropped the masked intrinsics' alignment argument; without an attribute they assume none.
        return [address] if llvm.llvm_version_info[0] >= 22 else [address, self.constant(4, I32)]

    def prefetch(self, address: Val, write: bool = False) -> None:
        """Ask for a line in the second-level cache. Any address is allowed."""
        self.intrinsic(
            "llvm.prefetch.p0", None, address, *(self.constant(n, I32) for n in (int(write), 2, 1))
        )
