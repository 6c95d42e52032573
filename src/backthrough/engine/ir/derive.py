"""Derive the backward step by the chain rule, and choose what the forward step must save for it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from operator import add
from typing import NamedTuple, assert_never

from backthrough.engine.ir.graph import Node, Program, Value, columns, needed
from backthrough.engine.ir.operations import Block, Const, Pointwise, Product, Row, Spread, Total, Unit


class WeightGradient(NamedTuple):
    """A block's gradient is Σ operandᵀ · delta over all rows and steps, or Σ delta for a vector."""

    block: Block
    delta: Node
    operand: Node | None


@dataclass(frozen=True)
class Derivative:
    """The backward step reads the tensors `d_output{k}` and `d_state{k}`, and the saved nodes."""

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
        seeds = tuple(graph.node(Row(name, start), node.width) for start, node in columns(value))
        for node, share in zip(value, seeds, strict=True):
            shares[node].append(share)
        return seeds

    def gradient(node: Node) -> Node:
        # Products first, so that they merge into one.
        terms = sorted(shares[node], key=lambda share: not isinstance(share.op, Product))
        return reduce(add, terms) if terms else graph.const(0, node.width)

    def chain(node: Node, delta: Node) -> tuple[Node | None, ...]:
        match node.op:
            case Row() | Const():
                return ()
            case Unit(block):
                d_weights.append(WeightGradient(block, delta, None))
                return ()
            case Total():
                return (graph.spread(delta, node.args[0].width),)
            case Spread():
                return (graph.total(delta),)
            case Product(matrices, biases):
                terms = list(zip(node.args, matrices, strict=True))
                d_weights.extend(WeightGradient(matrix, delta, x) for x, matrix in terms)
                d_weights.extend(WeightGradient(bias, delta, None) for bias in biases)
                return tuple(graph.node(Product((m.flipped(),)), x.width, (delta,)) for x, m in terms)
            case Pointwise():
                return node.op.value.chain(delta, node, *node.args)
            case _:
                assert_never(node.op)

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
    """Shorten the tape. Inputs and constants are still in the caller's tensors, and a new state that would be
    saved, such as a plain RNN's tanh, is the next step's old state."""
    saved = set(derivative.saved).difference(*program.inputs, *program.constants)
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
def reached_along_time(program: Program, given: tuple[bool, ...], steps: int, ragged: bool) -> set[int]:
    """Find the places among (*arguments, *weights) that get a gradient, and not None, from autograd.

    `given` says which outputs, and then which last states, have a gradient. A state of a ragged batch may skip steps.
    """
    paths, count = program.gradient_paths, len(program.states)
    first = len(program.inputs) + len(program.constants)
    states = range(first, first + count)
    outputs = [path for path, has in zip(paths[count:], given, strict=False) if has]
    live = {place for place, has in zip(states, given[len(program.outputs) :], strict=True) if has}
    found: set[int] = set()
    # Past `count` steps a gradient can only go round in circles, so no state is dropped any more.
    for step in range(min(steps, 2 * count + 1)):
        now = set[int]().union(*outputs, *(paths[place - first] for place in live))
        found |= now.difference(states)
        live = now.intersection(states) | (live if ragged or step > count else set())
    return found | live


def _is_costly(node: Node) -> bool:
    match node.op:
        case Row() | Product() | Total():
            return True
        case Unit() | Const() | Spread():
            return False
        case Pointwise():
            return node.op.value.costly
        case _:
            assert_never(node.op)


def _to_save(forward: list[Node], roots: list[Node], operands: set[Node]) -> tuple[Node, ...]:
    """Save the operands of products and what is costly; do cheap arithmetic again. Memory is the bottleneck."""
    kept = set(filter(_is_costly, forward)) | operands
    saved = kept.intersection(needed(roots, kept)) | operands
    # An activation of what is saved anyway, such as an LSTM's tanh(c), is cheaper to redo than to fetch.
    for node in reversed(forward):
        optional = node in saved - operands and isinstance(node.op, Pointwise)
        if optional and kept.intersection(needed(node.args, kept)) <= saved:
            saved.remove(node)
    return tuple(node for node in forward if node in saved)
