"""Lower recorded calls to a graph over rows, keeping track of where the batch lies in each tensor."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from backthrough.engine.ir.graph import Graph, Node, Program, Unsupported
from backthrough.engine.ir.operations import Block, Const, Pointwise, Product, Row, Unit
from backthrough.engine.ir.splitting import split_sliced
from backthrough.engine.precision import float_types
from backthrough.engine.tracing import contractions
from backthrough.engine.tracing.calls import FILL, NOISE, Call, Recording, Ref, Varies, replaced, without_dead
from backthrough.engine.tracing.contractions import EQUATIONS, WITH_BIAS, Labelled
from backthrough.engine.tracing.formulas import FORMULAS, MASK_FORMULAS
from backthrough.engine.tracing.moves import MOVES
from backthrough.engine.tracing.prologue import Port, Prologue
from backthrough.engine.tracing.reductions import MASK_REDUCTIONS, REDUCTIONS
from backthrough.engine.tracing.views import AcrossBatch, Batch, View, joined, own_shape, pointwise

MAX_MATRICES = 400  # A step may have this many blocks of weights; 320 take about 7 s to compile.
MAX_NODES = 5000  # A step may have this many operations, which take about a minute.


class Batching(NamedTuple):
    """This says how a step's tensors are dealt out to sequences. With no axis, all of them make one sequence."""

    sequences: int
    axis: int | None  # An argument has the batch on this axis, if its size there is right.
    strict: bool = False  # Every argument and result must have it there.
    any_size: bool = False  # The plan must also serve every other size of batch.

    def of(self, ref: Ref, axis: int) -> Batch | None:
        return (
            Batch(axis) if self.axis is not None and ref.shape[axis : axis + 1] == (self.sequences,) else None
        )


def lower(recording: Recording, counts: tuple[int, int, int], batching: Batching) -> tuple[Program, Prologue]:
    """Lower a recording whose arguments are so many inputs, constants and states.

    Its results are the new states and then the outputs.
    """
    program, prologue = _Lowering(recording, batching).lower(*counts)
    program = split_sliced(program)
    matrices = sum(len(node.args) for node in program.nodes if isinstance(node.op, Product))
    if matrices > MAX_MATRICES:
        raise Unsupported(
            f"multiplies by {matrices} blocks of weights, and at most {MAX_MATRICES} are compiled"
        )
    if len(program.nodes) > MAX_NODES:
        raise Unsupported(f"has {len(program.nodes):,} operations, and at most {MAX_NODES:,} are compiled")
    tiny = torch.finfo(program.dtype).tiny
    if any(isinstance(node.op, Const) and 0 < abs(node.op.value) < tiny for node in program.nodes):
        raise Unsupported(f"uses a number under {tiny:.2g}, which the kernels would take for zero")
    return program, prologue


class _Lowering:
    """A tensor is either inside the loop, with a view, or outside it, where the prologue makes it when asked."""

    def __init__(self, recording: Recording, batching: Batching) -> None:
        self.recording, self.batching, self.sequences = recording, batching, batching.sequences
        self.calls = without_dead(recording.calls, recording.results)
        self.makers = {ref: call for call in self.calls for ref in call.results}
        self.graph = Graph()
        states = [
            ref for ref in recording.rows if ref.varies is Varies.WITH_STATE and ref.dtype.is_floating_point
        ]
        self.dtype, self.floats = float_types(ref.dtype for ref in states or recording.rows)
        self.types = {*self.floats, torch.bool}
        self.views: dict[Ref, View] = {}
        self.ports: dict[str, dict[Port, Node]] = {"input": {}, "constant": {}, "state": {}}
        self.weights: dict[tuple[Ref, tuple[int, int]], int] = {}
        # For each tensor, these are the arguments, as (kind, number), to which autograd would hand its gradient.
        self.sources: defaultdict[Ref, set[tuple[str, int]]] = defaultdict(set)

    def lower(self, inputs: int, constants: int, states: int) -> tuple[Program, Prologue]:
        rows, results, batching = self.recording.rows, self.recording.results, self.batching
        kinds = ["input"] * inputs + ["constant"] * constants + ["state"] * states
        for kind, ref in zip(kinds, rows, strict=True):
            if ref.dtype in self.floats or (kind == "state" and ref.dtype is torch.bool):
                axis = batching.axis if kind == "state" and batching.axis else 0
                self.views[ref] = self.argument(kind, Port(ref, batching.of(ref, axis), ref.shape))
            elif kind == "state":
                raise Unsupported(f"has a state of {ref.dtype}")
        for call in self.calls:
            self.lower_call(call)

        ends = [port._replace(ref=new) for port, new in zip(self.ports["state"], results, strict=False)]
        for ref in results[states:]:
            found = self.views.get(ref)
            ends.append(
                Port(ref, found.batch if found and not batching.strict else batching.of(ref, 0), ref.shape)
            )
        if any(port.ref.dtype not in self.types for port in ends):
            raise Unsupported(f"returns a value that is not {self.dtype}")
        if any(
            old.ref.dtype is not new.ref.dtype for old, new in zip(self.ports["state"], ends, strict=False)
        ):
            raise Unsupported("changes the type of its state")
        nodes = [self.result(port) for port in ends]

        def graph_ports(kind: str) -> tuple[Node, ...]:
            return tuple(self.ports[kind].values())

        places = [(kind, k) for kind, ports in self.ports.items() for k in range(len(ports))]
        places += [("weight", k) for k in range(len(self.weights))]
        program = Program(
            self.graph,
            graph_ports("input"),
            graph_ports("constant"),
            graph_ports("state"),
            tuple(nodes[:states]),
            tuple(nodes[states:]),
            tuple(shape for _, shape in self.weights),
            tuple(tuple(sorted(map(places.index, self.sources[ref]))) for ref in results),
            self.dtype,
        )
        return program, self.prologue(rows[:inputs], constants, ends[:states], ends[states:])

    def prologue(self, xs: list[Ref], constants: int, states: list[Port], outputs: list[Port]) -> Prologue:
        inputs, added = list(self.ports["input"]), list(self.ports["constant"])[constants:]
        weights = [ref for ref, _ in self.weights]
        calls = without_dead(self.calls, [*(port.ref for port in inputs + added), *weights])
        # Even unused noise is drawn, in the order of the step, as it moves the generator.
        noise = sorted(
            (call for call in self.recording.calls if call.name == NOISE),
            key=lambda call: call.results[0].number,
        )
        calls = noise + [call for call in calls if call.name != NOISE]
        prologue = Prologue(
            self.recording.tensors,
            xs,
            calls,
            self.sequences,
            inputs,
            added,
            weights,
            states,
            outputs,
            self.dtype,
        )
        if self.batching.any_size and not prologue.makes_only_weights:
            raise Unsupported(
                "draws random numbers" if noise else "reads a tensor with a row for each sequence"
            )
        return prologue

    def argument(self, kind: str, port: Port) -> View:
        ports, shape = self.ports[kind], own_shape(port.shape, port.batch, self.sequences)
        if port not in ports:
            self.sources[port.ref].add((kind, len(ports)))
            ports[port] = self.graph.node(Row(f"{kind}{len(ports)}"), math.prod(shape))
        return View.dense(ports[port], shape, port.batch)

    def weight(self, ref: Ref, shape: tuple[int, int]) -> int:
        number = self.weights.setdefault((ref, shape), len(self.weights))
        self.sources[ref].add(("weight", number))
        return number

    def result(self, port: Port) -> Node:
        if self.batching.strict and self.batching.axis is not None and port.batch is None:
            raise AcrossBatch
        return self.stretched(port.ref, port.shape, port.batch).flat()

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
            raise (
                AcrossBatch if found else Unsupported(f"feeds back a value of {ref.dtype}, such as an index")
            )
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
            return View.dense(self.graph.const(float(value), math.prod(own)), own, batch)
        if maker and maker.name == "expand" and not maker.detached:
            expanded = self.stretched(maker.args[0], shape, batch)
            self.sources[ref] |= self.sources[maker.args[0]]
            return expanded
        # An axis of one might be a batch of one, unless the batch is a stand-in. Taken so, it never changes the graph.
        if ref.varies or (batch and not (self.batching.any_size and ref.shape[batch.axis] == 1)):
            return self.argument("input" if ref.varies else "constant", Port(ref, batch, tuple(shape)))
        width = math.prod(ref.shape)
        unit = Unit(Block(self.weight(ref, (1, width)), 0, 0, transposed=True))
        return View.dense(self.graph.node(unit, width), ref.shape, None)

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

    def lower_call(self, call: Call) -> None:
        first, varies = call.results[0], call.results[0].varies
        # Left to the prologue, `zeros_like(h)` and what follows from it would be made for one size of batch.
        if (
            call.name == FILL
            and first.dtype in self.types
            and self.batching.any_size
            and self.batching.of(first, 0)
        ):
            self.views[first] = self.view(first, Batch(0), self.sequences)
        if varies is not Varies.WITH_STATE and not any(ref in self.views for ref in call.reads):
            return
        try:
            made = self.apply(call)
            for ref, view in zip(call.results, made if isinstance(made, list) else [made], strict=False):
                if not math.prod(ref.shape):
                    raise Unsupported(f"makes a tensor with no elements in {call.name}")
                view = view.map(Pointwise.DETACH) if call.detached else view
                self.views[ref] = view.reshape_whole(tuple(ref.shape), self.sequences)
                if ref.dtype.is_floating_point and call.name != "detach" and not call.detached:
                    self.sources[ref] = set().union(*(self.sources[read] for read in call.reads))
        except Unsupported:
            if varies is Varies.WITH_STATE or self.batching.any_size:
                raise

    def apply(self, call: Call) -> View | list[View]:
        name, args, (_, whole, dtype, _) = call.name, call.args, call.results[0]
        if dtype not in self.types:
            raise Unsupported(f"leaves {str(self.dtype).removeprefix('torch.')} in {name}")
        if call.op is torch.ops.aten.view.dtype:
            raise Unsupported("reads the bits of one type as another")
        if name == "index_put" and _sets_by_mask(*args):
            name, args = "masked_fill", [args[0], args[1][0], args[2]]
        if name == "nan_to_num":  # Its default bounds are those of its type.
            x, nan, high, low = [*args, None, None, None][:4]
            largest = torch.finfo(dtype).max if dtype.is_floating_point else 1
            args = [x, nan or 0, largest if high is None else high, -largest if low is None else low]
        masks = dtype is torch.bool
        if masks and name == "constant_pad_nd":
            args = [*args[:2], *map(bool, args[2:])]
        if formula := (MASK_FORMULAS if masks else FORMULAS).get(name):
            batch = self.broadcast_batch(call.reads, len(whole))
            operands = replaced(args, Ref, lambda ref: self.aligned(ref, whole, batch))
            return pointwise(partial(formula, **call.kwargs), *operands)
        if rule := MOVES.get(name) or (MASK_REDUCTIONS if masks else REDUCTIONS).get(name):
            return rule(
                self.views.get(args[0]) or self.view(args[0]),
                *replaced(args[1:], Ref, self.view),
                **call.kwargs,
            )
        if name == "expand":
            return self.stretched(args[0], whole, self.broadcast_batch(call.reads, len(whole)))
        if name in ("cat", "stack"):
            return self.join(name, *args)
        if name == "einsum" or name in EQUATIONS:
            return self.contract(EQUATIONS.get(name) or args[0], call.reads, whole)
        if name in WITH_BIAS:
            return self.biased(EQUATIONS[WITH_BIAS[name]], whole, *args, **call.kwargs)
        raise Unsupported(
            f"{'makes a mask with' if masks else 'calls'} {name}, which the compiler does not support"
        )

    def join(self, name: str, refs: Sequence[Ref], dim: int = 0) -> View:
        refs = [ref for ref in refs if math.prod(ref.shape)]
        leader, batch = self.leader(refs)
        if name == "cat" and batch and batch.axis == dim % len(leader.shape):
            raise AcrossBatch
        parts = [self.stretched(ref, ref.shape, batch) for ref in refs]
        if name == "stack":
            parts = [part.unsqueeze(dim % (len(part.shape) + 1)) for part in parts]
        return joined(parts, dim)

    def biased(
        self, equation: str, whole: Sequence[int], bias: Ref, *factors: Ref, beta: Any = 1, alpha: Any = 1
    ) -> View:
        product = self.contract(equation, factors, whole).map(lambda y: y * alpha)
        if not beta:
            return product
        batch = product.batch
        if bias in self.views and not batch:
            raise AcrossBatch
        return product.map(lambda y, b: y + b * beta, self.aligned(bias, whole, batch))

    def contract(self, equation: str, refs: Sequence[Ref], whole: Sequence[int]) -> View:
        labels, result = contractions.parse(equation, [len(ref.shape) for ref in refs])
        leader, batch = self.leader(refs)
        operands = sorted(zip(refs, labels, strict=True), key=lambda operand: operand[0] != leader)
        label = operands[0][1][batch.axis] if batch else "?"
        if batch and (label not in result or any(own.count(label) > 1 for own in labels)):
            raise AcrossBatch

        def labelled(ref: Ref, own: str) -> Labelled:
            if batch and label in own:
                return Labelled(
                    self.view(ref, Batch(own.index(label), batch.inner), whole[result.index(label)]), own
                )
            return Labelled(self.view(ref), own)

        total = labelled(*operands[0])
        for k, (ref, own) in enumerate(operands[1:], 2):
            kept, packed = result + "".join(later for _, later in operands[k:]), None
            if not ref.varies and label not in own:
                stored, order = self.as_stored(ref, own)
                packed = contractions.by_weight(
                    total, order, stored.shape, kept, partial(self.weight, stored)
                )
                self.sources[ref] |= self.sources[stored]
            total = packed or contractions.by_terms([total, labelled(ref, own)], kept)
        if len(operands) == 1:
            total = contractions.by_terms([total], result)
        return replace(total.arranged(result), batch=batch and Batch(result.index(label), batch.inner))

    def as_stored(self, ref: Ref, labels: str) -> tuple[Ref, str]:
        """Look through the transpose of a matrix, as the kernels pack a weight from either order."""
        maker = self.makers.get(ref)
        if (
            maker
            and len(labels) == 2
            and not maker.detached
            and (maker.name == "t" or (maker.name, maker.args[-1]) == ("permute", [1, 0]))
        ):
            return maker.args[0], labels[::-1]
        return ref, labels


def _sets_by_mask(x: Ref, indices: Sequence[Ref | None], value: Ref, accumulate: bool = False) -> bool:
    """Say whether an `index_put` is `x[mask] = number`."""
    is_mask = [each and (each.shape, each.dtype) for each in indices] == [(x.shape, torch.bool)]
    return is_mask and math.prod(value.shape) == 1 and not accumulate
