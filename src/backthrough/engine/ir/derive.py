"""Derive the backward step by the chain rule, and choose what the forward step must save for it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import NamedTuple, assert_never

from backthrough.engine.ir.chain_rules import CHAIN_RULES
from backthrough.engine.ir.graph import Node, Program, needed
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

_FLAT = (
    Pointwise.DETACH,
    Pointwise.LESS,
    Pointwise.AT_MOST,
    Pointwise.EQUAL,
    Pointwise.ROUND,
)  # They have no slope.


class WeightGradient(NamedTuple):
    """A block's gradient is Σ operandᵀ · delta over all rows and steps, or Σ delta for a vector."""

    block: Block
    delta: Node
    operand: Node | None


@dataclass(frozen=True)
class Derivative:
    """The backward step reads the tensors `d_output{k}` and `d_state{k}`, and the saved nodes."""

    d_new_states: tuple[Node, ...]
    d_states: tuple[Node, ...]
    d_inputs: tuple[Node | None, ...]  # An input that is known to be zero has none.
    d_constants: tuple[Node, ...]  # These are one step's shares, which add up over time.
    d_weights: tuple[WeightGradient, ...]
    saved: tuple[Node, ...]
    carried: tuple[int, ...] = ()  # states whose values travel backwards too, after their gradients


def derive(program: Program, thrifty: bool = True) -> Derivative:
    """Derive the backward step. A `thrifty` one computes an activation again where that shortens the tape."""
    graph = program.graph
    forward = needed(program.results)
    shares: defaultdict[Node, list[Node]] = defaultdict(list)
    d_weights: list[WeightGradient] = []

    def seed(name: str, node: Node) -> Node:
        shares[node].append(graph.node(Row(name), node.width))
        return shares[node][-1]

    def gradient(node: Node) -> Node:
        # Products are added to each other first, and so are scatters, so that each kind merges into one node.
        kinds: dict[type, list[Node]] = {Product: [], Scatter: [], Pointwise: []}
        for share in shares[node]:
            kinds.get(type(share.op), kinds[Pointwise]).append(share)
        terms = [reduce(add, kinds[kind]) for kind in (Product, Scatter) if kinds[kind]] + kinds[Pointwise]
        return reduce(add, terms) if terms else graph.const(0, node.width)

    def chain(node: Node, delta: Node) -> tuple[Node | None, ...]:
        match node.op:
            case Row() | Const():
                return ()
            case Unit(block):
                d_weights.append(WeightGradient(block, delta, None))
                return ()
            case Gather(nest):
                return (graph.scatter(node.args[0].width, [(delta, nest)]),)
            case Scatter(nests):
                return tuple(graph.gather(delta, nest) for nest in nests)
            case Largest(nest):
                # Ties share the gradient equally, as in `torch.amax`.
                tied = node.args[0].equals(graph.gather(node, nest))
                return (tied * graph.gather(delta / graph.scatter(node.width, [(tied, nest)]), nest),)
            case Product(matrices, biases):
                terms = list(zip(node.args, matrices, strict=True))
                d_weights.extend(WeightGradient(matrix, delta, x) for x, matrix in terms)
                d_weights.extend(WeightGradient(bias, delta, None) for bias in biases)
                return tuple(graph.node(Product((m.flipped(),)), x.width, (delta,)) for x, m in terms)
            case Pointwise():
                return CHAIN_RULES[node.op](delta, node, *node.args)
            case _:
                assert_never(node.op)

    d_new_states = tuple(seed(f"d_state{k}", node) for k, node in enumerate(program.new_states))
    for k, node in enumerate(program.outputs):
        seed(f"d_output{k}", node)
    for node in reversed(forward):
        if shares[node]:
            for arg, share in zip(node.args, chain(node, gradient(node)), strict=True):
                if share is not None:
                    shares[arg].append(share)

    d_states, d_constants = (tuple(map(gradient, port)) for port in (program.states, program.constants))
    d_inputs = tuple(gradient(node) if isinstance(node.op, Row) else None for node in program.inputs)
    roots = [*d_states, *d_constants, *filter(None, d_inputs), *(each.delta for each in d_weights)]
    operands = {each.operand for each in d_weights if each.operand}
    saved = _to_save(forward, roots, operands, thrifty)
    return Derivative(d_new_states, d_states, d_inputs, d_constants, tuple(d_weights), saved)


def along_time(program: Program, derivative: Derivative) -> Derivative:
    """Shorten the tape. Inputs and constants are still in the caller's tensors, and a new state that would be
    saved, such as a plain RNN's tanh, is the next step's old state."""
    operands = {each.operand for each in derivative.d_weights}
    saved = set(derivative.saved).difference(program.inputs, program.constants)
    carried = []
    for k, (before, after) in enumerate(zip(program.states, program.new_states, strict=True)):
        if before in saved and after in saved - operands - set(program.states):
            carried.append(k)
            saved.remove(after)
    return replace(
        derivative,
        d_new_states=derivative.d_new_states + tuple(program.new_states[k] for k in carried),
        d_states=derivative.d_states + tuple(program.states[k] for k in carried),
        saved=tuple(node for node in derivative.saved if node in saved),
        carried=tuple(carried),
    )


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


def differentiates_in_vain(program: Program, given: tuple[bool, ...]) -> bool:
    """Say whether the backward step sends zeros through operations that autograd would leave out. They can meet an
    infinite slope there, and turn to NaN.

    `given` says which outputs, and then which last states, have a gradient.
    """
    has = dict(enumerate(given))
    flat = {node for node in program.nodes if node.op in _FLAT}
    outputs = [node for k, node in enumerate(program.outputs) if has.get(k)]
    # A state has a gradient at every step if it has one at the last, and each step gives it one again.
    pairs = enumerate(zip(program.states, program.new_states, strict=True), len(program.outputs))
    states = {before: after for k, (before, after) in pairs if has.get(k)}
    while not states.keys() <= (reached := set(needed([*outputs, *states.values()], flat))):
        states = {before: after for before, after in states.items() if before in reached}
    idle = set(needed(program.results, flat)) - reached - flat
    return any(isinstance(node.op, Pointwise | Product | Largest) for node in idle)


def _is_costly(node: Node) -> bool:
    match node.op:
        case Row() | Product() | Scatter() | Largest():
            return True
        case Unit() | Const() | Gather():
            return False
        case Pointwise():
            return node.op.value.costly
        case _:
            assert_never(node.op)


def _to_save(forward: list[Node], roots: list[Node], operands: set[Node], thrifty: bool) -> tuple[Node, ...]:
    """Save the operands of products and what is costly; do cheap arithmetic again. Memory is the bottleneck."""
    kept = set(filter(_is_costly, forward)) | operands
    saved = kept.intersection(needed(roots, kept)) | operands
    # An activation of what is saved anyway, such as an LSTM's tanh(c), is cheaper to redo than to fetch.
    for node in reversed(forward):
        optional = thrifty and node in saved - operands and isinstance(node.op, Pointwise)
        if optional and kept.intersection(needed(node.args, kept)) <= saved:
            saved.remove(node)
    return tuple(node for node in forward if node in saved)
