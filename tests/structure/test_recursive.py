import copy
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from layer_checks import assert_close, guarded, uneven_sum
from torch import nn

import backthrough as bt
from backthrough.engine.cpu.levels import LevelKernels
from backthrough.structure import (
    ChildSumCell,
    Recursive,
    TreeCell,
    from_brackets,
    from_edges,
    from_nested,
    from_terms,
)

CELLS = ["rnn", "lstm", "gru", "child-sum"]
INPUT, HIDDEN, ARITY = 5, 19, 3  # one size for most tests, so that they share their kernels

TARGETS = st.sampled_from("012")
# (target, word) or (target, children). With two words, subtrees often recur under other targets.
LABELLED = st.recursive(
    st.tuples(TARGETS, st.sampled_from("ab")),
    lambda trees: st.tuples(TARGETS, st.lists(trees, min_size=1, max_size=ARITY)),
    max_leaves=8,
)


def bracketed(tree):
    target, below = tree
    return f"({target} {below if isinstance(below, str) else ' '.join(map(bracketed, below))})"


def plain_step(cell, x, children):
    """One node, from its children's tuples of states."""
    if isinstance(cell, ChildSumCell):
        zeros = [x.new_zeros(1, width) for width in cell.message_sizes]
        messages = [cell.message(x[None], *child) for child in children]
        states = cell(x[None], *map(sum, zip(zeros, *messages, strict=True)))
    else:
        zeros = (x.new_zeros(1, cell.hidden_size),) * len(cell.states)
        states = cell(x[None], *zip(*children, *[zeros] * (cell.arity - len(children)), strict=True))
    return states if isinstance(states, tuple) else (states,)


def random_dag(nodes, seed=0):
    """Wide levels, children shared by many parents, any number of children, and some nodes with no symbol."""
    torch.manual_seed(seed)
    symbols = [None if k % 7 == 0 else int(torch.randint(150, ())) for k in range(nodes)]
    edges = [(k, int(c)) for k in range(nodes // 3, nodes) for c in torch.randint(k // 2, (1 + k % ARITY,))]
    return from_edges(symbols, edges)


def results(layer, forest, x):
    x = x.detach().to(next(layer.parameters()).dtype).requires_grad_()
    states = layer(forest, x, all_nodes=True)
    sources = [x, *(weight for weight in layer.parameters() if weight.requires_grad)]
    return states, torch.autograd.grad(uneven_sum(states), sources, materialize_grads=True)


def assert_fused_matches_float64(layer, forest):
    x = torch.randn(len(forest.symbols), layer.cell.input_size)
    assert layer.explain().startswith("Fused")
    with guarded() as fenced:
        found = results(layer, forest, fenced(x))
    assert_close(found, results(copy.deepcopy(layer).double(), forest, x))


@pytest.mark.parametrize("cell", CELLS)
@settings(max_examples=20)
@given(trees=st.lists(LABELLED, min_size=1, max_size=3))
@example(trees=[("0", "a")])
@example(trees=[("0", [("1", "a"), ("2", "a"), ("1", "a")]), ("2", [("0", "a")] * 3), ("1", "a")])
def test_the_dag_equals_plain_recursion_over_the_trees(cell, trees):
    torch.manual_seed(0)
    layer, head = Recursive(cell, INPUT, HIDDEN, ARITY).double(), torch.randn(HIDDEN, 3).double()
    table = torch.randn(2, INPUT).double().requires_grad_()
    losses = []

    def visit(target, below):
        if isinstance(below, str):
            states = plain_step(layer.cell, table["ab".index(below)], [])
        else:
            states = plain_step(layer.cell, table.new_zeros(INPUT), [visit(*child) for child in below])
        losses.append(-(states[0][0] @ head).log_softmax(0)[int(target)])
        return states

    roots = torch.cat([visit(*tree)[0] for tree in trees])
    expected = roots, torch.autograd.grad(sum(losses), [table, *layer.parameters()], materialize_grads=True)

    merged = from_brackets(map(bracketed, trees)).recoded("ab", "012")
    for forest, dtype, tolerance in (
        (merged, torch.float64, 1e-12),
        (merged.expanded(), torch.float64, 1e-12),
        (merged, torch.float32, 1e-4),
    ):
        ours, x = copy.deepcopy(layer).to(dtype), table[forest.symbols].to(dtype)
        logits = ours(forest, x, all_nodes=True)[forest.target_nodes] @ head.to(dtype)
        loss = nn.functional.cross_entropy(logits, forest.targets, reduction="sum")
        found = (
            ours(forest, x),
            torch.autograd.grad(loss, [table, *ours.parameters()], materialize_grads=True),
        )
        assert_close(found, expected, tolerance)


@pytest.mark.parametrize("cell", CELLS)
@settings(max_examples=15)
@given(
    st.lists(
        st.tuples(st.sampled_from("fg"), st.lists(st.integers(0, 5), max_size=ARITY)), min_size=1, max_size=6
    )
)
def test_symbols_on_inner_nodes_of_a_dag(cell, nodes):
    torch.manual_seed(0)
    layer, table = Recursive(cell, INPUT, HIDDEN, ARITY).double(), torch.randn(2, INPUT).double()
    terms = []
    for symbol, earlier in nodes:
        terms.append((symbol, *(terms[k % len(terms)] for k in earlier if terms)))

    def visit(symbol, *children):
        return plain_step(layer.cell, table["fg".index(symbol)], [visit(*child) for child in children])

    forest = from_nested(terms).recoded("fg")
    both = layer(forest, table[forest.symbols]), torch.cat([visit(*term)[0] for term in terms])
    gradients = partial(torch.autograd.grad, inputs=list(layer.parameters()), materialize_grads=True)
    assert_close(*((y, gradients(uneven_sum(y))) for y in both), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("workers", [1, 3])
def test_kernels_on_wide_levels_with_shared_children(cell, workers):
    with patch.object(LevelKernels, "workers", lambda self, work: workers):
        assert_fused_matches_float64(Recursive(cell, INPUT, HIDDEN, ARITY), random_dag(1500))


def test_a_gradient_is_the_same_every_time():
    layer, forest = Recursive("lstm", INPUT, HIDDEN, ARITY), random_dag(1500)
    x = torch.randn(len(forest.symbols), INPUT, requires_grad=True)
    with patch.object(LevelKernels, "workers", lambda self, work: 2):
        loss = uneven_sum(layer(forest, x))
        layer(forest, x + 1)
        first, second = (
            torch.autograd.grad(loss, [x, *layer.parameters()], retain_graph=True) for _ in range(2)
        )
    assert all(map(torch.equal, first, second))


def test_frozen_weights_no_gradients_and_no_structures():
    layer, forest = Recursive("rnn", INPUT, HIDDEN, ARITY).requires_grad_(False), random_dag(60)
    assert_fused_matches_float64(layer, forest)
    x = torch.randn(len(forest.symbols), INPUT)
    assert_close(layer(forest, x), results(layer, forest, x)[0][forest.roots])
    for path in (nullcontext(), bt.reference()):
        with path:
            assert layer(forest[[]], x[:0]).shape == (0, HIDDEN)


@pytest.mark.parametrize("cell", ["lstm", "child-sum"])
def test_second_derivatives(cell):
    layer, forest = Recursive(cell, INPUT, HIDDEN, ARITY), random_dag(30)
    x = torch.randn(len(forest.symbols), INPUT)

    def curvature(layer, x):
        (slope,) = torch.autograd.grad(uneven_sum(layer(forest, x.requires_grad_())), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))

    assert_close(curvature(layer, x.clone()), curvature(copy.deepcopy(layer).double(), x.double()))


@pytest.mark.parametrize(
    ("cell", "kind"), [("rnn", "RNN"), ("lstm", "LSTM"), ("child-sum", "LSTM"), ("gru", "GRU")]
)
def test_on_a_chain_each_cell_is_pytorchs(cell, kind):
    layer, theirs = Recursive(cell, 4, 3, arity=1).double(), getattr(nn, kind)(4, 3).double()
    ours = layer.cell
    if cell == "rnn":
        weights = [*ours.encode.weight.split([4, 3], 1), ours.encode.bias, 0]
    elif cell == "child-sum":
        i, g, o = ours.from_sum.weight.chunk(3)
        weights = [ours.from_x.weight, torch.cat([i, ours.from_child.weight, g, o]), ours.from_x.bias, 0]
    else:
        weights = [
            ours.from_x.weight,
            ours.from_h.weight,
            ours.from_x.bias,
            ours.from_h.bias if cell == "gru" else 0,
        ]
    with torch.no_grad():
        for weight, value in zip(theirs.parameters(), weights, strict=True):
            weight[:] = value
    x = torch.randn(5, 4).double()
    assert_close(layer(from_terms("e(d(c(b(a))))"), x, all_nodes=True), theirs(x)[0], 1e-12)


def test_only_child_sum_ignores_the_order_of_children():
    forest, x = from_terms(["f(a,b)", "f(b,a)"]), torch.randn(3, INPUT).double()
    for cell in CELLS:
        assert torch.allclose(*Recursive(cell, INPUT, HIDDEN).double()(forest, x)) == (cell == "child-sum")


class Sum(TreeCell):
    def __init__(self, input_size, hidden_size, arity):
        super().__init__(input_size, hidden_size, arity)
        self.weight = nn.Parameter(torch.ones(hidden_size))

    def forward(self, x, h):
        return self.weight * x + sum(h)


@pytest.mark.parametrize(
    ("depth", "children", "leaves", "inner"), [(60, 2, 2**60, 2**60 - 1), (10_000, 1, 1, 10_000)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_deltas_count_every_occurrence_in_a_deep_structure(depth, children, leaves, inner, dtype):
    term = "a"
    for _ in range(depth):
        term = ("f", *[term] * children)
    forest, x = from_nested([term]), torch.ones(2, 1, dtype=dtype, requires_grad=True)
    root = Recursive(Sum, 1, 1).to(dtype)(forest, x)
    root.backward()
    assert forest.nodes == depth + 1
    assert [root.item(), *x.grad[:, 0].tolist()] == pytest.approx([leaves + inner, leaves, inner], rel=1e-6)


class Attention(TreeCell):
    """Rows are totalled, and a missing child's zeros meet a bias."""

    def __init__(self, input_size, hidden_size, arity):
        super().__init__(input_size, hidden_size, arity)
        self.query, self.key = nn.Linear(input_size, hidden_size), nn.Linear(hidden_size, hidden_size)
        self.norm = nn.LayerNorm(hidden_size)

    def forward(self, x, h):
        query = self.query(x)
        return self.norm(query + sum((query * self.key(k)).sum(-1, keepdim=True).sigmoid() * k for k in h))


class Running(Sum):
    def forward(self, x, h):
        return super().forward(x, h).logcumsumexp(-1)


def test_a_cell_of_ones_own_is_compiled_or_says_why_not():
    assert_fused_matches_float64(Recursive(Attention, INPUT, HIDDEN, ARITY), random_dag(60))
    layer = Recursive(Running, 2, 2)
    x = torch.tensor([[2.0, 1.0], [9.0, 0.0]])
    with pytest.warns(UserWarning, match="calls logcumsumexp"):
        assert torch.equal(layer(from_terms("f(a)"), x)[0], (x[1] + x[0].logcumsumexp(0)).logcumsumexp(0))
    assert layer.explain().startswith("Reference loop")


def test_child_sum_takes_any_number_of_children_and_is_tais_equations():
    torch.manual_seed(0)
    layer, leaves = Recursive("child-sum", INPUT, HIDDEN), [f"s{k % 150:03}" for k in range(500)]
    forest = from_nested([("~", *leaves), ("~", "s000", ("~", *leaves[:40]))])
    assert_fused_matches_float64(layer, forest)

    cell, x = layer.double().cell, torch.randn(151, INPUT).double()
    (i, f, g, o), rows = cell.from_x(x).chunk(4, 1), torch.arange(500) % 150
    c = (i.sigmoid() * g.tanh())[rows]
    h = o.sigmoid()[rows] * c.tanh()
    i_h, g_h, o_h = cell.from_sum(h.sum(0)).chunk(3)
    memory = (i[-1] + i_h).sigmoid() * (g[-1] + g_h).tanh() + (
        (f[-1] + cell.from_child(h)).sigmoid() * c
    ).sum(0)
    assert_close(layer(forest, x)[0], (o[-1] + o_h).sigmoid() * memory.tanh(), 1e-12)


class WeightedMean(ChildSumCell):
    """Its messages are neither as many nor as wide as its states, and zeros would not send zeros."""

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.query = nn.Linear(input_size, hidden_size)

    @property
    def message_sizes(self):
        return self.hidden_size, 1

    def message(self, x, h):
        weight = (self.query(x) * h).mean(-1, keepdim=True).exp()
        return weight * h, weight

    def forward(self, x, weighted, weights):
        return torch.tanh(self.query(x) + weighted / (1 + weights))


def test_a_child_sum_cell_of_ones_own():
    torch.manual_seed(0)
    layer = Recursive(WeightedMean, INPUT, HIDDEN)
    assert_fused_matches_float64(layer, random_dag(300))
    x = torch.randn(2, INPUT)
    leaf = plain_step(layer.cell, x[0], [])
    assert_close(layer(from_terms("f(a,a,a)"), x), plain_step(layer.cell, x[1], [leaf] * 3)[0])


class Mute(WeightedMean):
    def message(self, x, h):
        return h


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Recursive("rnn", 2, 2)(from_terms("f(a,a,a)"), torch.ones(2, 2)), "3 children"),
        (lambda: Recursive("rnn", 2, 2)(from_terms("f(a,a)"), torch.ones(3, 2)), "a row for each"),
        (lambda: Recursive("rnn", 2, 2)("f(a)", torch.ones(2, 2)), "takes a Forest"),
        (lambda: Recursive(Sum, 3, 1)(from_terms("a"), torch.ones(1, 3)), "shaped as a child's"),
        (lambda: Recursive(Mute, 2, 2)(from_terms("f(a)"), torch.ones(2, 2)), "its message_sizes"),
        (lambda: Recursive("peephole", 2, 2), "no tree cell 'peephole'"),
        (lambda: Recursive(bt.Cell, 2, 2), "cell over time"),
        (lambda: Recursive("rnn", 2, 2, arity=33), "from 1 to 32"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(bt.InputError, match=message):
        call()


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_step_too_large_to_compile_runs_on_the_reference(cell):
    assert bt.structure.Recursive(cell, 2, 8, arity=18).explain().startswith("Fused")
    layer, forest = bt.structure.Recursive(cell, 2, 8, arity=19), bt.structure.from_terms(["f(a,b)"])
    with pytest.warns(UserWarning, match="at most 400 are compiled"):
        assert layer(forest, torch.randn(3, 2)).isfinite().all()
