import copy
import gzip
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backthrough as bt
from backthrough.structure import from_brackets, from_edges, from_nested, from_terms, limits
from backthrough.structure.terms import spelled

PAPER = ("f", ("X",), ("g", ("a",), ("Y",)))  # f(X,g(a,Y)), Goller and Küchler's figure 3


def unfolded(forest):
    trees, dag = [], forest.dag
    for symbol, children in zip(dag.symbols, np.split(dag.children, dag.starts[1:-1]), strict=False):
        name = forest.vocabulary[symbol] if symbol >= 0 else None
        trees.append((name, *(trees[child] for child in children)))
    return [trees[root] for root in forest.roots]


def subtrees(tree):
    return [tree, *(each for child in tree[1:] for each in subtrees(child))]


def written(tree):
    return spelled(tree[0]) + (f"( {' ,'.join(map(written, tree[1:]))})" if tree[1:] else "")


def trees_of(symbols):
    def grow(children):
        return st.builds(lambda symbol, below: (symbol, *below), symbols, st.lists(children, max_size=3))

    return st.recursive(st.tuples(symbols), grow, max_leaves=8)


@pytest.mark.parametrize(
    "forest",
    [
        from_terms("f(X,g(a,Y))"),
        from_terms([" f ( X, 'g'(a(), \"Y\"))\n"]),
        from_nested([("f", "X", ["g", "a", ("Y",)])]),
        from_edges({"p": "f", "q": "g", 1: "X", 2: "a", 3: "Y"}, [("q", 2), ("p", 1), ("q", 3), ("p", "q")]),
        from_edges(["f", "X", "g", "a", "Y"], torch.tensor([[0, 1], [0, 2], [2, 3], [2, 4]])),
    ],
)
def test_every_notation_gives_the_same_structure(forest):
    assert unfolded(forest) == [PAPER]


@settings(max_examples=60)
@given(st.lists(trees_of(st.sampled_from("ab") | st.text(max_size=3)), max_size=4), st.data())
def test_a_forest_holds_its_trees_with_each_subtree_once(trees, data):
    forest = from_terms(map(written, trees))
    chosen = data.draw(st.lists(st.integers(0, len(trees) - 1), max_size=5)) if trees else []
    for part, expected in (
        (forest, trees),
        (from_nested(trees), trees),
        (forest[chosen], [trees[k] for k in chosen]),
    ):
        every = [each for tree in expected for each in subtrees(tree)]
        assert unfolded(part) == unfolded(part.expanded()) == expected
        assert part.nodes == len(set(every))
        assert part.sizes.sum() == part.expanded().nodes == len(every)
        assert {part.vocabulary[at] for at in part.symbols} == {each[0] for each in every}


def test_targets_are_neither_symbols_nor_keys():
    forest = from_brackets(["(1 (2 a) (3 a))\n", "(4 (_ a) (10 A))"], lowercase=True)
    assert (forest.nodes, forest.vocabulary, forest.classes) == (2, ("a",), ("1", "2", "3", "4", "10"))
    assert forest.targets.tolist() == [1, 2, 0, 4, 3]
    assert forest.target_nodes.tolist() == [0, 0, 1, 0, 1]
    assert forest[[1, 1, 0]].targets.tolist() == [4, 3, 4, 3, 1, 2, 0]
    assert forest[torch.tensor([False, True])].targets.tolist() == forest[-1].targets.tolist() == [4, 3]


def test_treebank_layout():
    forest = from_brackets("( (S (NP the 8\xa01/2)\n     (VP (V ran))) )\n\n(X y)")
    assert unfolded(forest) == [(None, (None, ("the",), ("8\xa01/2",)), (None, ("ran",))), ("y",)]
    assert [forest.classes[code] for code in forest.targets] == ["NP", "V", "VP", "S", "X"]


def test_recoding_counts_what_is_unseen():
    forest = from_terms(["f(z,z)", "f(a)", "a"]).with_targets(["new", None, "old"])
    known = forest.recoded(["a", "b", "f"], ["old"])
    assert unfolded(known) == [("f", (None,), (None,)), ("f", ("a",)), ("a",)]
    assert known.unseen.tolist() == [2, 0, 0]
    assert known.targets.tolist() == [-100, 0]
    assert unfolded(copy.deepcopy(known)) == unfolded(known)


def test_any_nodes_can_be_the_roots():
    forest = from_edges("fab", [(0, 1), (0, 1)], roots=np.array([1, 0]))
    assert unfolded(forest) == [("a",), ("f", ("a",), ("a",))]
    assert forest.nodes == 2


def cyclic_list():
    inner = ["g", "a"]
    inner.append(outer := ["f", inner])
    return ["a", outer]


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: from_terms(["a", "f(a,g(b)"]), "Term 2, position 2: this '(' is never closed"),
        (lambda: from_terms("f(a))"), "Term 1, position 5: this ')' closes nothing"),
        (lambda: from_terms("f(a,,b)"), "position 5: expected a symbol"),
        (lambda: from_terms("f(a b)"), "position 5: expected ',' or ')'"),
        (lambda: from_terms("f([a,b])"), "position 3: expected a symbol"),
        (lambda: from_terms("f(a;b)"), "position 4: expected ',' or ')'"),
        (lambda: from_terms("f('a)"), "position 3: this quote is never closed"),
        (lambda: from_terms(" "), "the term is empty"),
        (lambda: from_terms([None]), "Term 1 must be text"),
        (
            lambda: from_terms("f(g(a,b,c))", arity=2),
            "position 3: this node has 3 children, and the model takes 2",
        ),
        (lambda: from_brackets("(1 a)\n(1 (2 a)\n(1 b))"), "Line 2, position 1: this '(' is not closed"),
        (lambda: from_brackets("(1 a)\n (1 (2 a)"), "Line 2, position 2: this '(' is never closed"),
        (lambda: from_brackets("(1 a)\n(1 a))"), "Line 2, position 6: this ')' closes nothing"),
        (lambda: from_brackets("(1 (2 a b c))", arity=2), "Line 1, position 4: this node has 3 children"),
        (lambda: from_brackets("((a b) c)"), "position 1: a bracket holds its target"),
        (lambda: from_brackets("(1 (a) (2 b))"), "position 4: a bracket holds its target"),
        (lambda: from_brackets("f(a)"), "'f' is outside any bracket"),
        (lambda: from_nested(cyclic_list()), "At [1][1][2]: this closes a cycle"),
        (lambda: from_nested([("f", "a", ("g", 1, 2, 3))], arity=2), "At [0][2]: this node has 3 children"),
        (lambda: from_nested([(("a", "b"), "c")]), "a symbol must be text"),
        (lambda: from_nested(("f", "a")), "Put a single one in a list"),
        (
            lambda: from_edges("abc", [(0, 1), (1, 2), (2, 1)]),
            "Edge 3, from 2 to node 1: this closes a cycle",
        ),
        (lambda: from_edges("abc", [(1, 2), (2, 1)]), "Edge 2, from 2 to node 1: this closes a cycle"),
        (lambda: from_edges("ab", [(0, 1), (0, 5)]), "Edge 2 names the node 5"),
        (lambda: from_terms("a").with_targets([1, 2]), "as many targets"),
    ],
)
def test_refusals_give_the_place(read, message):
    with pytest.raises(bt.InputError, match=re.escape(message)):
        read()


def test_limits(monkeypatch):
    monkeypatch.setattr(limits, "MOST_DEPTH", 50)
    monkeypatch.setattr(limits, "MOST_NODES", 1000)
    chains = [
        lambda n: from_terms("f(" * n + "a" + ")" * n),
        lambda n: from_brackets("(1 " * n + "(1 a)" + ")" * n),
        lambda n: from_edges("f" * (n + 1), [(k, k + 1) for k in range(n)]),
        lambda n: from_edges("f" * (n + 1), [(k + 1, k) for k in range(n)], roots=range(n + 1)),
    ]
    for chain in chains:
        assert chain(50).dag.heights.max() == 50
        for length, cause in ((51, "deeper than the limit"), (1001, "limit of 1,000 nodes")):
            with pytest.raises(bt.InputError, match=cause):
                chain(length)
    with pytest.raises(bt.InputError, match="limit of 1,000 nodes"):
        from_edges("f" * 41, [(k, k + 1) for k in range(40)] * 2).expanded()


@settings(max_examples=400)
@given(st.text("(((())),,  \n'\"_a1;", max_size=24) | st.text(max_size=12))
def test_any_text_gives_a_structure_or_a_refusal(text):
    for read in (from_terms, from_brackets):
        try:
            forest = read(text)
        except bt.InputError as error:
            assert re.match(r"(Term|Line) \d+, position \d+: ", str(error))
        else:
            assert forest.levels.nodes == forest.nodes
            if read is from_terms:
                assert unfolded(from_terms(map(written, unfolded(forest)))) == unfolded(forest)


def test_the_sentiment_treebank(data):
    with gzip.open(data / "trees/sst/train.txt.gz", "rt", encoding="utf-8") as file:
        forest = from_brackets(file, lowercase=True)
    assert (len(forest), len(forest.targets), forest.nodes, forest.arity) == (8544, 318_582, 156_842, 2)
