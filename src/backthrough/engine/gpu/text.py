"""These are the lines of one Triton kernel, and the indices, masks and addresses that they use.

The first axis of every value runs over lanes. A lane is one unit of one sequence. The other axes are padded to
powers of two, and the padding may hold anything. Only numbers and names made here enter the text.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.layout import Integers

MAX_LINES = 1500
MAX_TILE = 1 << 14  # One value of one unit may hold this many numbers, with its padding.
_LANES, _PER_WARP, _WARPS = 64, 256, 8  # A program has at most these lanes and warps.

_KERNEL = """\
def kernel({parameters}):
    LANES: tl.constexpr = {lanes}
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    sequence = lane // {units}
    unit = (lane % {units}).to(tl.int32)
    real = sequence < batch
    length = tl.load(lengths + sequence, mask=real, other=0)
    {before}
    for turn in range(steps):
        t = start + turn * direction
        live = t < length
        {during}
    {after}
"""


class Value(NamedTuple):
    code: str
    varies: bool = False  # It changes with time, and so is computed inside the loop.


class Source(NamedTuple):
    text: str
    parameters: dict[str, str]  # Each has its type, as Triton writes it.
    table: Integers
    units: int
    lanes: int
    warps: int


class Text:
    """Tensor k is passed as `p{k}`, with its strides along time and batch. Its columns lie side by side."""

    def __init__(self, units: int) -> None:
        self.units, self.widest = units, 1
        self.before, self.during, self.after = list[str](), list[str](), list[str]()
        self._names: dict[str, Value] = {}
        self._table: list[int] = []
        self._places: dict[bytes, int] = {}

    def let(self, form: str, *operands: Value, varies: bool = False) -> Value:
        """Name the value of an expression. One that does not vary is computed before the loop."""
        code = form.format(*(operand.code for operand in operands))
        if code not in self._names:
            if len(self._names) >= MAX_LINES:
                raise Unsupported(f"needs a GPU kernel of more than {MAX_LINES:,} lines")
            value = Value(f"v{len(self._names)}", varies or any(operand.varies for operand in operands))
            (self.during if value.varies else self.before).append(f"{value.code} = {code}")
            self._names[code] = value
        return self._names[code]

    def shape(self, sizes: Sequence[int]) -> str:
        """Write the shape of a value that has these sizes in each lane."""
        sizes = padded(sizes)
        self.widest = max(self.widest, math.prod(sizes))
        if self.widest > MAX_TILE:
            raise Unsupported(
                f"has a value of {self.widest:,} linked numbers, and {MAX_TILE:,} fit on the chip"
            )
        return f"[{', '.join(['LANES', *map(str, sizes)])}]"

    def constant(self, number: float, rank: int) -> Value:
        with np.errstate(over="ignore"):  # Bits can also say −0, infinity and NaN.
            bits = int(np.float32(number).view(np.int32))
        return self.let(f"tl.full({[1] * rank}, {bits}, tl.int32).to(tl.float32, bitcast=True)")

    def index(self, numbers: Integers) -> str:
        """Write an expression for an array of shape (units, ...): by strides if it has any, or from the table."""
        first, rank = int(numbers.flat[0]), numbers.ndim
        strides = [stride(numbers, axis) for axis in range(rank)]
        if all((np.diff(numbers, axis=axis) == step).all() for axis, step in enumerate(strides)):
            counters = [spread("unit", [0], rank), *self._counters(numbers.shape[1:])]
            terms = [f"{counter} * {step}" for counter, step in zip(counters, strides, strict=True)]
            return self.let(" + ".join([*terms, str(first)])).code
        held = numbers[:1] if (numbers == numbers[0]).all() else numbers
        start = self._places.setdefault(held.tobytes(), len(self._table))
        if start == len(self._table):
            self._table += held.ravel().tolist()
        places = np.broadcast_to(start + np.arange(held.size).reshape(held.shape), numbers.shape)
        return self.let(
            f"tl.load(table + {self.index(places)}, mask={self.mask(held.shape[1:])}, other=0)"
        ).code

    def mask(self, sizes: Sequence[int], lanes: str = "real") -> str:
        """Write the mask of the places that are no padding, in the lanes that count."""
        bounds = zip(self._counters(sizes), sizes, padded(sizes), strict=True)
        terms = [f"({counter} < {size})" for counter, size, room in bounds if size < room]
        return " & ".join([spread(lanes, [0], len(sizes) + 1), *terms])

    def load(self, tensor: int, columns: Integers, varies: bool) -> Value:
        address, mask = self._access(tensor, columns, varies)
        return self.let(f"tl.load({address}, mask={mask}, other=0.0)", varies=varies)

    def store(self, tensor: int, columns: Integers, value: Value, every_step: bool) -> None:
        address, mask = self._access(tensor, columns, every_step)
        (self.during if every_step else self.after).append(f"tl.store({address}, {value.code}, mask={mask})")

    def source(self, tensors: int) -> Source:
        lanes = min(_LANES, max(1, _PER_WARP // self.widest))
        warps = min(_WARPS, max(1, self.widest // _PER_WARP))
        parameters = {"table": "*i32", "lengths": "*i64"}
        parameters |= dict.fromkeys(("batch", "steps", "start", "direction"), "i64")
        for k in range(tensors):
            parameters |= {f"p{k}": "*fp32", f"step{k}": "i64", f"row{k}": "i64"}
        text = _KERNEL.format(
            parameters=", ".join(
                n + (": tl.int64" if kind == "i64" else "") for n, kind in parameters.items()
            ),
            lanes=lanes,
            units=self.units,
            before="\n    ".join(self.before),
            during="\n        ".join(self.during),
            after="\n    ".join(self.after),
        )
        return Source(text, parameters, np.array(self._table or [0]), self.units, lanes, warps)

    def _access(self, tensor: int, columns: Integers, varies: bool) -> tuple[str, str]:
        self.shape(columns.shape[1:])
        row = f"(t * step{tensor} + sequence * row{tensor})" if varies else f"(sequence * row{tensor})"
        address = f"p{tensor} + {spread(row, [0], columns.ndim)} + {self.index(columns)}"
        return address, self.mask(columns.shape[1:], "live" if varies else "real")

    def _counters(self, sizes: Sequence[int]) -> list[str]:
        rooms = enumerate(padded(sizes), 1)
        return [spread(f"tl.arange(0, {room})", [axis], len(sizes) + 1) for axis, room in rooms]


def padded(sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple(1 << (size - 1).bit_length() for size in sizes)


def spread(code: str, axes: Sequence[int], rank: int) -> str:
    """Put a value's axes at these places among so many."""
    if len(axes) == rank:
        return code
    return f"{code}[{', '.join(':' if axis in axes else 'None' for axis in range(rank))}]"


def stride(numbers: Integers, axis: int) -> int:
    """Return the first difference along an axis."""
    return int(numbers.take(min(1, numbers.shape[axis] - 1), axis).flat[0] - numbers.flat[0])
