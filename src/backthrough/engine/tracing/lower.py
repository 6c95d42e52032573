"""Lower recorded ATen calls to a graph over rows.

Slices are pushed down to the weights, so `linear(x).chunk(4)` becomes four products, each in whole vectors.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, reduce
from itertools import accumulate, pairwise
from operator import add, sub
from typing import Any, assert_never

import torch

from backthrough.engine.ir.graph import (
    Graph,
    Node,
    Program,
    Signature,
    Unsupported,
    Value,
    columns,
    needed,
    width_of,
)
from backthrough.engine.ir.operations import Block, Const, Pointwise, Product, Row, Spread, Total, Unit
from backthrough.engine.tracing.formulas import FORMULAS, MASK_FORMULAS
from backthrough.engine.tracing.record import Call, Recording, Ref, without_dead

Cuts = defaultdict[Any, set[int]]

_COPIES = ("clone", "alias", "view", "_unsafe_view", "_to_copy")
_MOVES = ("cat", "expand", "slice", "split", "split_with_sizes")
_WITHOUT_GRADIENT = ("detach", "zeros_like", "ones_like", "full_like")

MAX_MATRICES = 400  # blocks of weights in one step; 320 take about 7 s to compile
MAX_NODES = 20_000  # over all rounds of cutting, which then take a fraction of a second


def lower(recording: Recording, signature: Signature) -> tuple[Program, list[Ref]]:
    """Return the program, and the tensors that it takes as weights.

    The recording's arguments are those of the signature, and its results are the new states and then the outputs.
    """
    # Where one use reads a part of a value, all uses must read it in those parts, or it is computed twice.
    cuts: Cuts = defaultdict(set)
    recording, nodes = recording._replace(calls=without_dead(recording.calls, recording.results)), 0
    while True:
        lowering = _Lowering(recording, cuts)
        program = lowering.program(signature)
        matrices = sum(len(node.args) for node in needed(program.results) if isinstance(node.op, Product))
        if matrices > MAX_MATRICES:
            raise Unsupported(
                f"multiplies by {matrices} blocks of weights, and at most {MAX_MATRICES} are compiled"
            )
        if (nodes := nodes + len(program.graph)) > MAX_NODES:
            raise Unsupported("cuts its values into too many pieces, as shifting a state by a few units does")
        before = sum(map(len, cuts.values()))
        _note_cuts(program, cuts)
        if sum(map(len, cuts.values())) == before:
            return program, list(lowering.weights)


def _note_cuts(program: Program, cuts: Cuts) -> None:
    for node in needed(program.results):
        if isinstance(node.op, Row):
            cuts[node.op.tensor] |= {node.op.start, node.op.start + node.width}
        if isinstance(node.op, Product):
            for block in node.op.matrices:
                start = block.column if block.transposed else block.row
                cuts[block.weight, block.transposed] |= {start, start + node.width}
    names = program.signature.split(program.signature.names)[2]
    for name, successor in zip(names, program.new_states, strict=True):
        cuts[name] |= {start for start, _ in columns(successor)}


class _Lowering:
    def __init__(self, recording: Recording, cuts: Cuts) -> None:
        self.recording, self.cuts = recording, cuts
        self.batch = recording.rows[0].shape[0]
        self.graph = Graph()
        self.values: dict[Ref, Value] = {}
        self.weights: dict[Ref, int] = {}
        self.transposes = {c.results[0]: c.args[0] for c in recording.calls if _is_transpose(c)}
        self.narrow = cache(self._narrow)

    def program(self, signature: Signature) -> Program:
        for name, ref in zip(signature.names, self.recording.rows, strict=True):
            self.values[ref] = self.cut(self.graph.node(Row(name, 0), ref.shape[1]), name)
        for call in self.recording.calls:
            if call.results[0].per_row:
                self.lower(call)
        if not all(ref.per_row for ref in self.recording.results):
            raise Unsupported("returns a value that depends on neither its input nor its states")
        if any(ref.dtype is not torch.float32 for ref in self.recording.results):
            raise Unsupported("returns a value that is not float32")
        inputs, constants, states, _ = map(tuple, signature.split([*map(self.value, self.recording.rows)]))
        results = tuple(self.value(ref) for ref in self.recording.results)
        successors = tuple(
            tuple(part for start, node in columns(old) for part in self.slice(new, start, start + node.width))
            for old, new in zip(states, results, strict=False)
        )
        shapes = tuple((math.prod(ref.shape[:-1]), math.prod(ref.shape[-1:])) for ref in self.weights)
        outputs = results[len(states) :]
        return Program(
            self.graph, inputs, constants, states, successors, outputs, shapes, self.gradient_paths()
        )

    def gradient_paths(self) -> tuple[tuple[int, ...], ...]:
        """Find for each result the arguments and weights to which autograd would hand a gradient from it."""
        sources = defaultdict(set, {ref: {k} for k, ref in enumerate([*self.recording.rows, *self.weights])})
        for transposed, stored in self.transposes.items():
            sources[transposed] |= sources[stored]
        for call in self.recording.calls:
            for result in call.results:
                if result.per_row and result.dtype.is_floating_point and _name(call) not in _WITHOUT_GRADIENT:
                    sources[result] = set().union(*(sources[ref] for ref in call.reads))
        return tuple(tuple(sorted(sources[ref])) for ref in self.recording.results)

    def lower(self, call: Call) -> None:
        name = _name(call)
        rule = getattr(self, f"aten_{name}", None)
        _, shape, dtype, _ = call.results[0]
        formula = (MASK_FORMULAS if dtype is torch.bool else FORMULAS).get(name)
        if dtype not in (torch.float32, torch.bool):
            raise Unsupported(f"leaves float32 in {name}")
        moves_masks = name in _COPIES + _MOVES and all(ref.dtype is torch.bool for ref in call.reads)
        if dtype is torch.bool and not (formula or moves_masks):
            raise Unsupported(f"makes a mask with {name}, which the compiler does not support")
        if not (rule or formula or name in _COPIES):
            raise Unsupported(f"calls {name}, which the compiler does not support")
        if len(shape) != 2 or shape[0] != self.batch or shape[1] == 0:
            raise Unsupported(f"calls {name} for a result that is not of shape (batch, width)")
        if formula:
            operands = [self.value(arg) if isinstance(arg, Ref) else arg for arg in call.args]
            results = [self.map(lambda *parts: formula(*parts, **call.kwargs), *operands)]
        elif rule:
            results = rule(*call.args, **call.kwargs)
        elif call.op is torch.ops.aten.view.dtype:
            raise Unsupported("reads the bits of one type as another")
        else:
            results = [self.value(call.args[0])]
        self.values.update(zip(call.results, results, strict=False))

    def value(self, ref: Ref) -> Value:
        if ref in self.values:
            return self.values[ref]
        if ref.per_row or math.prod(ref.shape[:-1]) != 1:
            raise Unsupported(
                f"uses a value of shape {tuple(ref.shape)} that is neither a row each nor per unit"
            )
        return (self.graph.node(Unit(self.block(ref, transposed=True)), math.prod(ref.shape)),)

    def block(self, ref: Ref, transposed: bool) -> Block:
        return Block(self.weights.setdefault(ref, len(self.weights)), 0, 0, transposed)

    def cut(self, node: Node, source: Any) -> Value:
        edges = sorted(self.cuts[source] | {0, node.width})
        return tuple(self.narrow(node, start, stop) for start, stop in pairwise(edges))

    def _narrow(self, node: Node, start: int, stop: int) -> Node:
        if stop - start == node.width:
            return node
        op, args = node.op, node.args
        match op:
            case Spread():
                return self.graph.spread(args[0], stop - start)
            case Row(tensor, first):
                op = Row(tensor, first + start)
            case Unit(block):
                op = Unit(block.shifted(start))
            case Product(matrices, biases):
                op = Product(*(tuple(block.shifted(start) for block in each) for each in (matrices, biases)))
            case Pointwise() | Const() | Total():  # A total has width 1, and so is never narrowed.
                args = tuple(self.narrow(arg, start, stop) for arg in args)
            case _:
                assert_never(op)
        return self.graph.node(op, stop - start, args)

    def slice(self, value: Value, start: int, stop: int) -> Value:
        return tuple(
            self.narrow(node, max(start - first, 0), min(stop - first, node.width))
            for first, node in columns(value)
            if first < stop and start < first + node.width
        )

    def map(self, formula: Callable[..., Node], *operands: Any) -> Value:
        """Apply a pointwise formula run by run. Operands of width 1 are spread, and numbers passed on."""
        values = [operand for operand in operands if isinstance(operand, tuple)]
        width = max(map(width_of, values))
        edges = sorted({start for value in values for start, _ in columns(value)} | {width})

        def part(operand: Any, start: int, stop: int) -> Any:
            if not isinstance(operand, tuple):
                return operand
            if width_of(operand) == 1:
                return self.graph.spread(operand[0], stop - start)
            return self.slice(operand, start, stop)[0]

        return tuple(formula(*(part(operand, *run) for operand in operands)) for run in pairwise(edges))

    def total(self, value: Value) -> Node:
        return reduce(add, map(self.graph.total, value))

    def variance(self, value: Value, count: float) -> tuple[Value, Value]:
        width = width_of(value)
        rough = self.map(sub, value, (self.total(value) / width,))
        # The mean of what is left is the first mean's rounding error. With it gone, a constant row is exactly zero.
        centred = self.map(sub, rough, (Pointwise.DETACH(self.total(rough) / width),))
        return centred, (self.total(self.map(lambda x: x * x, centred)) / count,)

    def along_units(self, x: Ref, dim: int | Sequence[int] | None) -> Value:
        if dim not in (1, -1, [1], [-1]):
            raise Unsupported("works across the batch")
        return self.value(x)

    # One method for each ATen operator that is not pointwise, with that operator's arguments.

    def aten_mm(self, x: Ref, matrix: Ref) -> list[Value]:
        if matrix.per_row:
            raise Unsupported("multiplies by a matrix that depends on the input or a state")
        stored = self.transposes.get(matrix)
        block = self.block(stored or matrix, transposed=stored is None)
        value = self.value(x)
        op = Product(tuple(block.shifted(inputs=start) for start, _ in columns(value)))
        product = self.graph.node(op, matrix.shape[1], value)
        return [self.cut(product, (block.weight, block.transposed))]

    def aten_addmm(self, bias: Ref, x: Ref, matrix: Ref, beta: float = 1, alpha: float = 1) -> list[Value]:
        return [self.map(lambda y, b: y * alpha + b * beta, *self.aten_mm(x, matrix), self.value(bias))]

    def aten_cat(self, parts: list[Ref], dim: int = 0) -> list[Value]:
        return [tuple(node for part in parts for node in self.along_units(part, dim))]

    def aten_expand(self, x: Ref, size: list[int]) -> list[Value]:
        value = self.value(x)
        return [value if size[-1] in (-1, x.shape[1]) else (self.graph.spread(value[0], size[-1]),)]

    def aten_slice(
        self, x: Ref, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
    ) -> list[Value]:
        if step != 1:
            raise Unsupported("slices with a stride")
        if dim == 0 and not start and (end is None or end > 2**32):
            return [self.value(x)]
        return [self.slice(self.along_units(x, dim), *slice(start, end).indices(x.shape[1])[:2])]

    def aten_split(self, x: Ref, size: int, dim: int = 0) -> list[Value]:
        return self.aten_split_with_sizes(x, [size] * math.ceil(x.shape[1] / size), dim)

    def aten_split_with_sizes(self, x: Ref, sizes: list[int], dim: int = 0) -> list[Value]:
        return [self.slice(self.along_units(x, dim), *run) for run in pairwise([0, *accumulate(sizes)])]

    def aten_sum(self, x: Ref, dim: list[int], keepdim: bool, dtype: Any = None) -> list[Value]:
        return [(self.total(self.along_units(x, dim)),)]

    def aten_mean(self, x: Ref, dim: list[int], keepdim: bool, dtype: Any = None) -> list[Value]:
        return [(self.total(self.along_units(x, dim)) / x.shape[1],)]

    def aten_var(self, x: Ref, dim: list[int], keepdim: bool, correction: float | None = None) -> list[Value]:
        count = x.shape[1] - (1 if correction is None else correction)
        return [self.variance(self.along_units(x, dim), count if count > 0 else math.nan)[1]]

    def aten_native_layer_norm(
        self, x: Ref, shape: list[int], weight: Ref | None, bias: Ref | None, eps: float
    ) -> list[Value]:
        centred, (variance,) = self.variance(self.along_units(x, -len(shape)), x.shape[1])
        result = self.map(lambda x, scale: x * scale, centred, (1 / Pointwise.SQRT(variance + eps),))
        if weight:
            result = self.map(lambda x, gain: x * gain, result, self.value(weight))
        return [self.map(add, result, self.value(bias)) if bias else result]


def _name(call: Call) -> str:
    return str(call.op.overloadpacket.__name__).removesuffix("_")


def _is_transpose(call: Call) -> bool:
    op, args, aten = call.op, call.args, torch.ops.aten
    return op is aten.t.default or (op is aten.permute.default and list(args[1]) == [1, 0])
