"""Write a loop as a Triton kernel.

A node is computed at whichever columns its reader asks for, so a gather costs nothing: it only changes the question.
States, sums and products are held once, in their tiles. No program reads memory that the kernel writes, and no two
lanes write to one place, so the kernel needs no barrier of its own and no atomics, and always gives the same bits.
"""

import math
from functools import reduce
from typing import NamedTuple, assert_never

import numpy as np

from backthrough.engine.gpu.stages import Loop, Sweep
from backthrough.engine.gpu.text import Source, Text, Value, padded, spread, stride
from backthrough.engine.gpu.units import turns_at
from backthrough.engine.ir.graph import Node, Unsupported
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import (
    Block,
    Const,
    Gather,
    Largest,
    Pointwise,
    Product,
    Row,
    Scatter,
    Unit,
)
from backthrough.engine.layout import NONE, Integers

MAX_WEIGHTS = 1 << 15  # The recurrent weights stay in registers, and this is half of a multiprocessor's.

FORMS = {
    Pointwise.ADD: "{} + {}",
    Pointwise.SUB: "{} - {}",
    Pointwise.MUL: "{} * {}",
    Pointwise.NEG: "{} * -1.0",
    Pointwise.DETACH: "{}",
    Pointwise.LESS: "({} < {}).to(tl.float32)",
    Pointwise.AT_MOST: "({} <= {}).to(tl.float32)",
    Pointwise.EQUAL: "({} == {}).to(tl.float32)",
    Pointwise.ROUND: "libdevice.rint({})",
    Pointwise.WITH_SLOPE: "{}",
    Pointwise.SELECT: "tl.where({} != 0.0, {}, {})",
    Pointwise.DIV: "tl.div_rn({}, {})",
    Pointwise.SQRT: "tl.sqrt_rn({})",
    Pointwise.SIGMOID: "1.0 / (1.0 + tl.exp(-{}))",
    Pointwise.TANH: "libdevice.tanh({})",
    Pointwise.EXP: "tl.exp({})",
    Pointwise.EXPM1: "libdevice.expm1({})",
    Pointwise.LOG: "tl.log({})",
    Pointwise.LOG1P: "libdevice.log1p({})",
    Pointwise.POW: "libdevice.pow({}, {})",
    Pointwise.SIN: "tl.sin({})",
    Pointwise.COS: "tl.cos({})",
    Pointwise.ATAN: "libdevice.atan({})",
    Pointwise.ERF: "tl.erf({})",
}


class Matrix(NamedTuple):
    block: Block
    fan_in: int
    fan_out: int


class Port(NamedTuple):
    """A port is a node's tensor. It is "read" or "stored" at each step, or is its "first", "last" or "total"."""

    kind: str
    node: Node


def write(sweep: Sweep, loop: Loop) -> tuple[Source, list[Port | Matrix]]:
    """Return the kernel, and the tensors that it takes. Raises `Unsupported` if it would not fit on the chip."""
    writer = _Writer(sweep, loop)
    try:
        writer.write()
    except RecursionError:
        raise Unsupported("has too long a chain of operations for a GPU kernel") from None
    return writer.text.source(len(writer.tensors)), list(writer.tensors)


class _Writer:
    def __init__(self, sweep: Sweep, loop: Loop) -> None:
        self.sweep, self.loop, self.tiles = sweep, loop, loop.tiles
        self.text = Text(units=len(self.tiles[loop.states[0]]))
        self.tensors: dict[Port | Matrix, int] = {}
        self.held = {state: Value(f"state{k}", varies=True) for k, state in enumerate(loop.states)}
        self.known: dict[tuple[Node, tuple[int, ...], bytes], Value] = {}
        # The gradient of a maximum looks for its bits among the candidates, so those are never computed anew.
        candidates = {node.args[0] for node in sweep.nodes if isinstance(node.op, Largest)}
        self.given = (sweep.series | loop.earlier | candidates).difference(self.tiles)

    def write(self) -> None:
        text, tiles = self.text, self.tiles
        updates: list[tuple[Port, Value, Value, Value]] = []
        for node in self.loop.stored:
            text.store(self.tensor(Port("stored", node)), tiles[node], self.at(node, tiles[node]), True)
        for state in self.loop.states:
            first = text.load(self.tensor(Port("first", state)), tiles[state], varies=False)
            new = self.at(self.sweep.carried[state], tiles[state])
            updates.append((Port("last", state), self.held[state], first, new))
        for k, node in enumerate(self.loop.summed):
            total, zero = Value(f"total{k}", varies=True), text.constant(0, tiles[node].ndim)
            new = text.let("{} + {}", total, self.at(node, tiles[node]))
            updates.append((Port("total", node), total, zero, new))
        # All new values are named before any is assigned, as one may be another's old value.
        assignments = []
        for port, variable, first, new in updates:
            tile = tiles[port.node]
            text.before.append(f"{variable.code} = {self.whole(first, tile).code}")
            kept = text.let(f"tl.where({spread('live', [0], tile.ndim)}, {{}}, {{}})", new, variable)
            assignments.append(f"{variable.code} = {kept.code}")
            text.store(self.tensor(port), tile, variable, every_step=False)
        text.during += assignments

    def tensor(self, role: Port | Matrix) -> int:
        return self.tensors.setdefault(role, len(self.tensors))

    def whole(self, value: Value, columns: Integers) -> Value:
        return self.text.let(f"tl.broadcast_to({{}}, {self.text.shape(columns.shape[1:])})", value)

    def at(self, node: Node, columns: Integers) -> Value:
        """Compute a node at columns of shape (units, ...). The value broadcasts to that shape."""
        # Axes that only repeat are dropped and the others sorted, so that like questions get one answer.
        moving = [axis for axis in range(1, columns.ndim) if np.diff(columns, axis=axis).any()]
        order = [0, *sorted(moving, key=lambda axis: -abs(stride(columns, axis)))]
        rest = [axis for axis in range(columns.ndim) if axis not in order]
        plain = columns.transpose(order + rest).reshape(*(columns.shape[axis] for axis in order), -1)[..., 0]
        key = node, plain.shape, plain.tobytes()
        value = self.known[key] = self.known.get(key) or self.compute(node, plain)
        if order != sorted(order):
            value = self.text.let(f"tl.permute({{}}, {np.argsort(order).tolist()})", value)
        return self.text.let(spread("{}", order, columns.ndim), value) if rest else value

    def compute(self, node: Node, columns: Integers) -> Value:
        self.text.shape(columns.shape[1:])
        if node in self.given:
            return self.read(node, columns)
        match node.op:
            case Const(number):
                return self.text.constant(number, columns.ndim)
            case Gather(nest):
                return self.at(node.args[0], nest.columns()[columns])
            case Pointwise():
                form = FORMS[node.op]
                return self.text.let(form, *(self.at(arg, columns) for arg in node.args[: form.count("{}")]))
            case Row() | Unit() | Product() | Scatter() | Largest():
                return self.picked(node, columns) if node in self.tiles else self.read(node, columns)
            case _:
                assert_never(node.op)

    def read(self, node: Node, columns: Integers) -> Value:
        varies = any(self.sweep.reads[each] for each in ([node] if node in self.sweep.reads else node.args))
        return self.text.load(self.tensor(Port("read", node)), columns, varies)

    def picked(self, node: Node, columns: Integers) -> Value:
        """Pick columns from a node's tile."""
        text, tile = self.text, self.tiles[node]
        if node not in self.held:
            self.held[node] = self.whole(self.summed(node), tile)
        if np.array_equal(columns, tile):
            return self.held[node]
        rooms, sizes = padded(tile.shape[1:]), columns.shape[1:]
        places = np.empty(node.width, np.int64)
        places[tile] = np.ravel_multi_index(tuple(np.indices(tile.shape[1:])), rooms)
        index = self.whole(
            text.let(f"tl.where({text.mask(sizes)}, {text.index(places[columns])}, 0)"), columns
        )
        held, wanted = math.prod(rooms), math.prod(padded(sizes))
        source, flat = f"tl.reshape({{}}, {text.shape([held])})", f"tl.reshape({{}}, {text.shape([wanted])})"
        if (
            wanted > held
        ):  # Before 3.9, Triton builds such a gather for several warps only if it has one axis.
            source = f"tl.reshape({{}}, [LANES * {held}])"
            flat = f"tl.reshape({flat} + tl.arange(0, LANES)[:, None] * {held}, [LANES * {wanted}])"
        gather = f"tl.gather({source}, {flat}, {int(wanted <= held)})"
        return text.let(f"tl.reshape({gather}, {text.shape(sizes)})", self.held[node], index)

    def summed(self, node: Node) -> Value:
        """Compute the tile of a maximum, a scatter or a product."""
        if isinstance(node.op, Largest):
            return self.reduced(node, node.args[0], node.op.nest)
        if isinstance(node.op, Scatter):
            terms = [self.reduced(node, *term) for term in zip(node.args, node.op.nests, strict=True)]
        else:
            assert isinstance(node.op, Product)
            pairs = list(zip(node.args, node.op.matrices, strict=True))
            terms = [self.product(node, arg, block) for arg, block in pairs if arg in self.tiles]
            # The biases and the products of inputs are one large product before the loop.
            rest = [(arg, block) for arg, block in pairs if arg not in self.tiles]
            if rest or node.op.biases:
                op = Product(tuple(block for _, block in rest), node.op.biases)
                early = node.graph.node(op, node.width, tuple(arg for arg, _ in rest))
                terms.append(self.read(early, self.tiles[node]))
        return reduce(lambda a, b: self.text.let("{} + {}", a, b), terms)

    def reduced(self, node: Node, arg: Node, nest: Nest) -> Value:
        """Compute one argument's share of a scatter, or the maximum."""
        text, tile = self.text, self.tiles[node]
        turns = turns_at(nest, node.width)[tile]
        own = self.tiles.get(arg)
        if own is not None and own.shape[: tile.ndim] == tile.shape and np.array_equal(own.flat, turns.flat):
            turns = own
        present, mask = turns != NONE, text.mask(turns.shape[1:])
        if not present.all():
            mask += f" & ({text.index(present.astype(np.int64))} != 0)"
            turns = np.where(present, turns, turns.max(tuple(range(1, turns.ndim)), keepdims=True).clip(0))
        largest = isinstance(node.op, Largest)
        neutral = text.constant(-math.inf if largest else 0, turns.ndim)
        value = self.whole(text.let(f"tl.where({mask}, {{}}, {{}})", self.at(arg, turns), neutral), turns)
        for axis in reversed(range(tile.ndim, turns.ndim)):
            # Triton's maximum passes over a NaN, which PyTorch's keeps.
            with_nan = f"tl.max({{0}}, {axis}) + tl.sum(tl.where({{0}} != {{0}}, {{0}}, 0.0), {axis})"
            value = text.let(with_nan if largest else f"tl.sum({{}}, {axis})", value)
        return value

    def product(self, node: Node, arg: Node, block: Block) -> Value:
        """Multiply by weights that are loaded once. Plain float32 is used, as `tl.dot` needs 16 sequences."""
        text, tile = self.text, self.tiles[node]
        tensor = self.tensor(Matrix(block, arg.width, node.width))
        weights = sum(math.prod(padded(each[1:])) for each in self.tensors if isinstance(each, Matrix))
        if weights > MAX_WEIGHTS or math.prod(padded([arg.width, node.width])) > MAX_WEIGHTS // 2:
            raise Unsupported("has more recurrent weights than fit on the chip")
        inputs = np.arange(arg.width).reshape(1, -1, *[1] * (tile.ndim - 1))
        matrix = text.load(tensor, inputs * node.width + tile[:, None], varies=False)
        x = text.let(f"tl.where({text.mask(inputs.shape[1:])}, {{}}, 0.0)", self.at(arg, inputs))
        return text.let("tl.sum({} * {}, 1)", x, matrix)
