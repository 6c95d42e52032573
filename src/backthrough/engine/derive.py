"""The backward step, by the chain rule over the forward graph, and what the forward step must save for it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from operator import add
from typing import NamedTuple

from backthrough.engine.graph import Affine, Block, Node, Program, Value, columns, needed
from backthrough.engine.primitives import POINTWISE


class WeightGradient(NamedTuple):
    """Over all rows and steps, Σ operandᵀ · delta, or Σ delta for a vector."""

    block: Block
    delta: Node
    operand: Node | None


@dataclass(frozen=True)
class Derivative:
    """A step backwards in time. It reads the tensors `d_output{k}` and `d_state{k}`, and the saved nodes."""

    d_new_states: tuple[Value, ...]
    d_states: tuple[Value, ...]
    d_inputs: tuple[Value, ...]
    d_weights: tuple[WeightGradient, ...]
    saved: tuple[Node, ...]
    carried: tuple[int, ...] = ()  # states whose values travel backwards too, after their gradients


def derive(program: Program) -> Derivative:
    graph = program.graph
    forward = needed(program.results)
    shares: defaultdict[Node, list[Node]] = defaultdict(list)
    d_weights: list[WeightGradient] = []

    def seed(name: str, value: Value) -> Value:
        seeds = tuple(graph.node("row", node.width, detail=(name, start)) for start, node in columns(value))
        for node, share in zip(value, seeds, strict=True):
            shares[node].append(share)
        return seeds

    def gradient(node: Node) -> Node:
        # Products first, so that they merge into one.
        terms = sorted(shares[node], key=lambda share: share.op != "product")
        return reduce(add, terms) if terms else graph.const(0, node.width)

    def chain(node: Node, delta: Node) -> tuple[Node | None, ...]:
        match node.op:
            case "row" | "const":
                return ()
            case "unit":
                d_weights.append(WeightGradient(node.detail, delta, None))
                return ()
            case "total":
                return (graph.spread(delta, node.args[0].width),)
            case "spread":
                return (graph.total(delta),)
            case "product":
                terms = list(zip(node.args, node.detail.matrices, strict=True))
                d_weights.extend(WeightGradient(matrix, delta, x) for x, matrix in terms)
                d_weights.extend(WeightGradient(bias, delta, None) for bias in node.detail.biases)
                return tuple(
                    graph.node("product", x.width, (delta,), Affine((m.flipped(),))) for x, m in terms
                )
        return POINTWISE[node.op].chain(delta, node, *node.args)

    d_new_states = tuple(seed(f"d_state{k}", value) for k, value in enumerate(program.new_states))
    for k, value in enumerate(program.outputs):
        seed(f"d_output{k}", value)
    for node in reversed(forward):
        if shares[node]:
            for arg, share in zip(node.args, chain(node, gradient(node)), strict=True):
                if share is not None:
                    shares[arg].append(share)

    d_states = tuple(tuple(map(gradient, value)) for value in program.states)
    d_inputs = tuple(tuple(map(gradient, value)) for value in program.inputs)
    roots = [node for value in d_states + d_inputs for node in value] + [each.delta for each in d_weights]
    operands = {each.operand for each in d_weights if each.operand}
    return Derivative(d_new_states, d_states, d_inputs, tuple(d_weights), _to_save(forward, roots, operands))


def along_time(program: Program, derivative: Derivative) -> Derivative:
    """The same with a shorter tape. The input is still in the caller's tensor, and a new state that would be
    saved, such as a plain RNN's tanh, is the next step's old state."""
    saved = set(derivative.saved).difference(*program.inputs)
    operands = {each.operand for each in derivative.d_weights}
    old = {node for value in program.states for node in value}
    carried = []
    for k, (before, after) in enumerate(zip(program.states, program.new_states, strict=True)):
        if saved >= set(before) and len((saved - operands - old).intersection(after)) == len(after):
            carried.append(k)
            saved -= set(after)
    return replace(
        derivative,
        d_new_states=derivative.d_new_states + tuple(program.new_states[k] for k in carried),
        d_states=derivative.d_states + tuple(program.states[k] for k in carried),
        saved=tuple(node for node in derivative.saved if node in saved),
        carried=tuple(carried),
    )


@lru_cache(1024)
def reached(program: Program, given: tuple[bool, ...], steps: int, ragged: bool) -> set[int]:
    """Find the places among (*inputs, *states, *weights) that get a gradient, and not None, from autograd.

    `given` says which outputs, and then which last states, have a gradient. A state of a ragged batch may skip steps.
    """
    paths, count = program.gradient_paths, len(program.states)
    states = range(len(program.inputs), len(program.inputs) + count)
    outputs = [path for path, has in zip(paths[count:], given, strict=False) if has]
    live = {place for place, has in zip(states, given[len(program.outputs) :], strict=True) if has}
    found: set[int] = set()
    for step in range(min(steps, 2 * count + 1)):
        now = set[int]().union(*outputs, *(paths[place - states.start] for place in live))
        found |= now.difference(states)
        live = now.intersection(states) | (live if ragged or step > count else set())
    return found | live


def _to_save(forward: list[Node], roots: list[Node], operands: set[Node]) -> tuple[Node, ...]:
    """Save the operands of products and what is costly; do cheap arithmetic again. Memory is the bottleneck."""
    costly = {
        node
        for node in forward
        if node.op in ("row", "product", "total") or (node.op in POINTWISE and POINTWISE[node.op].costly)
    }
    kept = costly | operands
    saved = kept.intersection(needed(roots, kept)) | operands
    # An activation of what is saved anyway, such as an LSTM's tanh(c), is cheaper to redo than to fetch.
    for node in reversed(forward):
        optional = node in saved - operands and node.op in POINTWISE
        if optional and kept.intersection(needed(node.args, kept)) <= saved:
            saved.remove(node)
    return tuple(node for node in forward if node in saved)
