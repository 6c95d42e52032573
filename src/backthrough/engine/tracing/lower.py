"""Lower recorded calls to a graph over rows, and to the work that PyTorch does around the loop."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from backthrough.engine.ir.graph import Node, Program, Unsupported
from backthrough.engine.ir.nest import Nest
from backthrough.engine.ir.operations import Const, Product
from backthrough.engine.ir.splitting import split_sliced
from backthrough.engine.tracing import integers
from backthrough.engine.tracing.calls import (
    CHECK,
    FILL,
    NOISE,
    Call,
    Parts,
    Recording,
    Ref,
    Varies,
    without_dead,
)
from backthrough.engine.tracing.epilogue import Epilogue
from backthrough.engine.tracing.operands import Batching
from backthrough.engine.tracing.ports import Port
from backthrough.engine.tracing.prologue import Prologue
from backthrough.engine.tracing.reductions import REDUCTIONS
from backthrough.engine.tracing.rewriting import Rewriter, formula_for
from backthrough.engine.tracing.translation import Translator
from backthrough.engine.tracing.views import AcrossBatch, Batch, View

MAX_MATRICES = 400  # A step may have this many blocks of weights; 320 take about 7 s to compile.
MAX_NODES = 5000  # A step may have this many operations, which take about a minute.
_WIDEST_FORMULA = 1 << 16  # Past so many terms for one sequence, PyTorch's own operator is the faster.

_SIMPLE_FORMULAS = {"index_put", "select_scatter", "slice_scatter", "_to_copy", "mul", "einsum", "mm"}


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


class _Lowering(Translator):
    """A lowering takes a recording's calls in turn, and leaves to PyTorch those before the loop and after it."""

    def __init__(self, recording: Recording, batching: Batching) -> None:
        super().__init__(recording, batching)
        self.calls: list[Call] = []  # These are the calls so far, with those of their formulas.
        self.live: set[Ref] = set()

    def lower(self, inputs: int, constants: int, states: int) -> tuple[Program, Prologue]:
        rows, results, batching = self.recording.rows, self.recording.results, self.batching
        kinds = ["input"] * inputs + ["constant"] * constants + ["state"] * states
        for kind, ref in zip(kinds, rows, strict=True):
            if kind == "state" or ref.dtype in self.floats:
                axis = batching.axis if kind == "state" and batching.axis else 0
                self.enter(kind, Port(ref, batching.of(ref, axis), ref.shape))
        checks = [call.results[0] for call in self.recording.calls if call.name == CHECK]
        calls = without_dead(self.recording.calls, [*results, *checks])
        self.live = {*results, *(ref for call in calls for ref in call.reads)}
        needed = {call.results[0] for call in without_dead(calls, [*results[:states], *checks])}
        for call in calls:
            self.lower_call(call, optional=self.batching.has_epilogue and call.results[0] not in needed)

        epilogue, outputs = self.epilogue(calls, results[states:])
        ends = [port._replace(ref=new) for port, new in zip(self.ports["state"], results, strict=False)]
        if any(
            old.ref.dtype is not new.ref.dtype for old, new in zip(self.ports["state"], ends, strict=True)
        ):
            raise Unsupported("changes the type of its state")
        for ref in outputs:
            found = self.views.get(self.pairs.get(ref, (ref,))[0])
            ends.append(
                Port(ref, found.batch if found and not batching.strict else batching.of(ref, 0), ref.shape)
            )
        nodes, paths, reasons = (
            list(map(self.result, ends)),
            [self.sources[port.ref] for port in ends],
            list[str](),
        )
        if self.checks.found:
            if not batching.checks:
                raise Unsupported(
                    f"needs a check in case it {self.checks.found[0][0]}, and none is made here"
                )
            failures, reasons = self.checks.output()
            nodes, paths = [*nodes, failures], [*paths, set()]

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
            tuple(tuple(sorted(map(places.index, path))) for path in paths),
            self.dtype,
        )
        return program, self.prologue(
            rows[:inputs], constants, ends[:states], ends[states:], reasons, epilogue
        )

    def enter(self, kind: str, port: Port) -> None:
        ref = port.ref
        if ref.dtype is self.dtype.to_complex():
            both = self.argument(kind, port)
            self.pairs[ref] = self.rewriter.part_of(ref), self.rewriter.part_of(ref)
            for k, part in enumerate(self.pairs[ref]):
                half = self.graph.gather(both.node, Nest.run(k * both.nest.size, both.nest.size))
                self.views[part], self.sources[part] = replace(both, node=half), self.sources[ref]
        elif ref.dtype in self.types:
            self.views[ref] = self.argument(kind, port)
            self.check_integers()
        else:
            raise Unsupported(f"has a state of {ref.dtype}")

    @cached_property
    def rewriter(self) -> Rewriter:
        return Rewriter(max(ref.number for ref in self.recording.refs), self.recording.device)

    def epilogue(self, calls: list[Call], outputs: list[Ref]) -> tuple[Epilogue | None, list[Ref]]:
        """Return what is left to do after the loop, and what the kernels must put out."""
        refs = {*outputs, *(ref for call in calls for ref in call.reads)}
        given = {
            ref for ref in refs if ref.varies is Varies.WITH_TIME or (ref.varies and self.is_inside(ref))
        }
        later = [ref for ref in outputs if ref.varies and ref not in given]
        if not later or not self.batching.has_epilogue:
            return None, outputs
        calls = without_dead(calls, later, given)
        read = [ref for call in calls for ref in call.reads if ref in given]
        made = [ref for ref in outputs if ref not in later]
        return Epilogue(calls, outputs), list(dict.fromkeys(made + read))

    def prologue(
        self,
        xs: list[Ref],
        constants: int,
        states: list[Port],
        outputs: list[Port],
        reasons: list[str],
        epilogue: Epilogue | None,
    ) -> Prologue:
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
            reasons,
            epilogue,
        )
        if self.batching.any_size and not prologue.makes_only_weights:
            raise Unsupported(
                "draws random numbers" if noise else "reads a tensor with a row for each sequence"
            )
        return prologue

    def result(self, port: Port) -> Node:
        if self.batching.strict and self.batching.axis is not None and port.batch is None:
            raise AcrossBatch
        parts = self.pairs.get(port.ref, (port.ref,))
        if parts[0].dtype not in self.types:
            raise Unsupported(f"returns a value of {port.ref.dtype}")
        self.unchecked.clear()
        rows = [self.stretched(part, port.shape, port.batch).flat() for part in parts]
        self.check_integers()
        width = rows[0].width
        return self.graph.scatter(
            len(rows) * width, [(row, Nest.run(k * width, width)) for k, row in enumerate(rows)]
        )

    def lower_call(self, call: Call, optional: bool = False) -> None:
        """An `optional` call feeds no state, so the epilogue can make it."""
        first, varies = call.results[0], call.results[0].varies
        self.calls.append(call)
        self.makers.update(dict.fromkeys(call.results, call))
        if call.name == CHECK:
            holds, reason = call.args
            found = self.views.get(holds) or self.view(holds, self.batching.of(holds, 0), self.sequences)
            return self.checks.add(found.flat(), reason)
        # Left to the prologue, `zeros_like(h)` and what follows from it would be made for one size of batch.
        if (
            call.name == FILL
            and first.dtype in self.types
            and self.batching.any_size
            and self.batching.of(first, 0)
        ):
            self.views[first] = self.view(first, Batch(0), self.sequences)
            self.check_integers()
        if varies is not Varies.WITH_STATE and not any(map(self.is_inside, call.reads)):
            return
        inside, checks = varies is Varies.WITH_STATE or self.batching.any_size, len(self.checks.found)
        try:
            if formula := self.formula_for(call):
                # On inputs alone, PyTorch's own operator is better than any but the simplest formula.
                if inside or call.name in _SIMPLE_FORMULAS:
                    self.rewrite(call, formula)
            elif call.is_complex:
                raise Unsupported(
                    f"calls {call.name} on complex numbers, which the compiler does not support"
                )
            elif inside or not integers.needs_exact(call):
                self.keep(call, self.apply(call))
        except Unsupported:
            if inside and not optional:
                raise
            del self.checks.found[checks:]
            for ref in call.results:
                self.views.pop(ref, None)
                self.pairs.pop(ref, None)

    def formula_for(self, call: Call) -> Callable[..., Any] | None:
        only_values = call.name in REDUCTIONS and self.live.isdisjoint(call.results[1:])
        return None if only_values and not call.is_complex else formula_for(call)

    def keep(self, call: Call, made: View | list[View]) -> None:
        for ref, view in zip(call.results, made if isinstance(made, list) else [made], strict=False):
            if not math.prod(ref.shape) and call.name != "slice":
                raise Unsupported(f"makes a tensor with no elements in {call.name}")
            if math.prod(ref.shape):
                self.name(ref, view, call.reads, call.detached or call.name == "detach")

    def rewrite(self, call: Call, formula: Callable[..., Any]) -> None:
        if any(ref.varies is Varies.WITH_STATE and not self.is_inside(ref) for ref in call.reads):
            raise Unsupported(f"hands {call.name} a value that the kernels do not make")
        calls, made = self.rewriter.rewrite(call, formula, self.pairs)
        wanted = {
            ref: each for ref, each in zip(call.results, made, strict=False) if each and ref in self.live
        }
        roots = [part for each in wanted.values() for part in ((each,) if isinstance(each, Ref) else each)]
        calls = without_dead(calls, roots + [each.results[0] for each in calls if each.name == CHECK])
        self.live.update(roots, *(each.reads for each in calls))
        for inner in calls:
            self.lower_call(inner)
            found = self.views.get(inner.results[0])
            if found and found.node.width > _WIDEST_FORMULA and not call.is_complex:
                raise Unsupported(f"calls {call.name} on a tensor so large that PyTorch is the faster")
        self.unchecked.clear()
        for ref, each in wanted.items():
            if isinstance(each, Ref):
                self.name(ref, self.views.get(each) or self.view(each), [each], call.detached)
            else:
                self.name_pair(ref, each, call.detached)
        self.check_integers()

    def name_pair(self, ref: Ref, parts: Parts, detached: bool) -> None:
        if ref.dtype is not self.dtype.to_complex():
            raise Unsupported(f"makes a value of {ref.dtype}")
        leader, batch = self.leader(parts)
        names = self.rewriter.part_of(ref), self.rewriter.part_of(ref)
        for name, part in zip(names, parts, strict=True):
            self.name(name, self.stretched(part, leader.shape, batch), [part], detached)
        self.pairs[ref], self.sources[ref] = names, self.sources[names[0]] | self.sources[names[1]]
