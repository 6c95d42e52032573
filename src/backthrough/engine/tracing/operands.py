"""Find each tensor of a step as a view of the graph, keeping track of where the batch lies in it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from backthrough.engine.ir.graph import Graph, Node, Unsupported
from backthrough.engine.ir.operations import Block, Const, Pointwise, Row, Unit
from backthrough.engine.precision import float_types
from backthrough.engine.tracing import integers
from backthrough.engine.tracing.calls import (
    FILL,
    Call,
    Parts,
    Recording,
    Ref,
    Varies,
)
from backthrough.engine.tracing.checks import Checks
from backthrough.engine.tracing.integers import INTEGERS
from backthrough.engine.tracing.ports import Port
from backthrough.engine.tracing.views import AcrossBatch, Batch, View, own_shape


class Batching(NamedTuple):
    """This says how a step's tensors are dealt out to sequences. With no axis, all of them make one sequence."""

    sequences: int
    axis: int | None  # An argument has the batch on this axis, if its size there is right.
    strict: bool = False  # Every argument and result must have it there.
    any_size: bool = False  # The plan must also serve every other size of batch.
    checks: bool = False  # The caller will look at the checks and run the epilogue.

    @property
    def has_epilogue(self) -> bool:
        return self.checks and not self.strict

    def of(self, ref: Ref, axis: int) -> Batch | None:
        return (
            Batch(axis) if self.axis is not None and ref.shape[axis : axis + 1] == (self.sequences,) else None
        )


class Operands:
    """A tensor is either inside the loop, with a view, or outside it, where the prologue makes it when asked."""

    def __init__(self, recording: Recording, batching: Batching) -> None:
        self.recording, self.batching, self.sequences = recording, batching, batching.sequences
        self.makers: dict[Ref, Call] = {}
        self.graph = Graph()
        numbers = [ref for ref in recording.rows if ref.dtype.is_floating_point or ref.dtype.is_complex]
        states = [ref for ref in numbers if ref.varies is Varies.WITH_STATE]
        self.dtype, self.floats = float_types(ref.dtype.to_real() for ref in states or numbers)
        self.types = {*self.floats, torch.bool, *INTEGERS}
        self.bound = integers.bound_for(self.dtype, recording.refs)
        self.pairs: dict[Ref, Parts] = {}
        self.checks = Checks()
        self.unchecked: list[Node] = []  # The call that is being lowered takes these integers from outside.
        self.views: dict[Ref, View] = {}
        self.ports: dict[str, dict[Port, Node]] = {"input": {}, "constant": {}, "state": {}}
        self.weights: dict[tuple[Ref, tuple[int, int]], int] = {}
        # For each tensor, these are the arguments, as (kind, number), to which autograd would hand its gradient.
        self.sources: defaultdict[Ref, set[tuple[str, int]]] = defaultdict(set)

    def is_inside(self, ref: Ref) -> bool:
        return ref in self.views or ref in self.pairs

    def name(self, ref: Ref, view: View, reads: Sequence[Ref], detached: bool) -> None:
        if detached and view.node.op is not Pointwise.DETACH:
            view = view.map(Pointwise.DETACH)
        self.views[ref] = view.reshape_whole(tuple(ref.shape), self.sequences)
        if ref.dtype.is_floating_point and not detached:
            self.sources[ref] = set().union(*(self.sources[read] for read in reads))

    def argument(self, kind: str, port: Port) -> View:
        ports, shape = self.ports[kind], own_shape(port.shape, port.batch, self.sequences)
        if port not in ports:
            self.sources[port.ref].add((kind, len(ports)))
            ports[port] = self.graph.node(
                Row(f"{kind}{len(ports)}"), math.prod(shape) * (1 + port.ref.dtype.is_complex)
            )
        return View.dense(self.from_outside(port.ref, ports[port]), shape, port.batch)

    def from_outside(self, ref: Ref, node: Node) -> Node:
        small = self.counts(ref) or (isinstance(node.op, Const) and abs(node.op.value) < self.bound)
        if not (ref.dtype.is_floating_point or ref.dtype.is_complex or ref.dtype is torch.bool or small):
            self.unchecked.append(node)
        return node

    def counts(self, ref: Ref) -> bool:
        """Say whether a tensor only numbers some places, as in the formula for an index."""
        if not (maker := self.makers.get(ref)):
            return False
        if maker.name in ("detach", "alias", "unsqueeze", "neg"):
            return self.counts(maker.args[0])
        return maker.op is torch.ops.aten.arange.default and maker.args[0] < self.bound

    def check_integers(self) -> None:
        while self.unchecked:
            self.check_size(integers.size_of(self.unchecked.pop()))

    def check_size(self, size: Node) -> None:
        self.checks.add(size < self.bound, integers.too_large(self.bound))

    def weight(self, ref: Ref, shape: tuple[int, int]) -> int:
        number = self.weights.setdefault((ref, shape), len(self.weights))
        self.sources[ref].add(("weight", number))
        return number

    def view(self, ref: Ref, batch: Batch | None = None, extent: int = 0) -> View:
        """Return a view that has the batch here, on an axis of that extent, or is the same all along that axis."""
        found = self.views.get(ref)
        if found and found.batch == batch and (batch is None or ref.shape[batch.axis] == extent):
            return found
        if (
            found
            and batch
            and not found.batch
            and (found.shape[batch.axis] == 1 or not found.strides[batch.axis])
        ):
            return found.take(batch.axis, range(1))
        if ref.varies is Varies.WITH_STATE:
            source = self.makers[ref].name if ref in self.makers else "its state"
            raise (
                AcrossBatch
                if found
                else Unsupported(f"reads a result of {source} that the kernels do not make")
            )
        if ref.dtype.is_complex:
            raise Unsupported("mixes complex numbers with a real operator")
        if not math.prod(ref.shape):
            raise Unsupported("uses a tensor with no elements")
        shape = (
            ref.shape if batch is None else (*ref.shape[: batch.axis], extent, *ref.shape[batch.axis + 1 :])
        )
        if (maker := self.makers.get(ref)) and maker.name == FILL:
            value, own = (
                torch.full((), maker.args[1], dtype=ref.dtype, device="cpu"),
                own_shape(shape, batch, self.sequences),
            )
            return View.dense(
                self.from_outside(ref, self.graph.const(float(value), math.prod(own))), own, batch
            )
        if maker and maker.name == "expand" and not maker.detached:
            expanded = self.stretched(maker.args[0], shape, batch)
            self.sources[ref] |= self.sources[maker.args[0]]
            return expanded
        # An axis of one might be a batch of one, unless the batch is a stand-in. Taken so, it never changes the graph.
        if ref.varies or (batch and not (self.batching.any_size and ref.shape[batch.axis] == 1)):
            return self.argument("input" if ref.varies else "constant", Port(ref, batch, tuple(shape)))
        width = math.prod(ref.shape)
        unit = Unit(Block(self.weight(ref, (1, width)), 0, 0, transposed=True))
        return View.dense(self.from_outside(ref, self.graph.node(unit, width)), ref.shape, None)

    def aligned(self, ref: Ref, whole: Sequence[int], batch: Batch | None) -> View:
        """Return the view of an operand that broadcasts to a result of this shape, with the batch here."""
        if batch is None or batch.axis < len(whole) - len(ref.shape):
            return self.view(ref)
        return self.view(ref, batch.shifted(len(ref.shape) - len(whole)), whole[batch.axis])

    def stretched(self, ref: Ref, whole: Sequence[int], batch: Batch | None) -> View:
        return self.aligned(ref, whole, batch).broadcast(own_shape(whole, batch, self.sequences), batch)

    def leader(self, refs: Sequence[Ref]) -> tuple[Ref, Batch | None]:
        """Find the operand that decides where the batch is: one that has it and, if possible, follows the state."""
        inside = [ref for ref in refs if ref in self.views] or refs[:1]
        ref = max(
            inside, key=lambda ref: (ref in self.views and self.views[ref].batch is not None, ref.varies)
        )
        return ref, self.views[ref].batch if ref in self.views else None

    def broadcast_batch(self, refs: Sequence[Ref], rank: int) -> Batch | None:
        ref, batch = self.leader(refs)
        return batch and batch.shifted(rank - len(ref.shape))
