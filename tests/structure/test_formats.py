"""CoNLL-U, brackets with tags, JSON and syntax trees, each against the term that it should equal."""

import ast
import json
import re
import sysconfig
import tokenize
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import backthrough as bt
from backthrough.structure import (
    Recursive,
    from_ast,
    from_brackets,
    from_conllu,
    from_json,
    from_nested,
    from_terms,
    limits,
)
from backthrough.structure.grouping import grouped


def terms(forest, nodes=None):
    written, dag = [], forest.dag
    for node, symbol in enumerate(dag.symbols):
        below = ",".join(written[child] for child in dag.children[dag.starts[node] : dag.starts[node + 1]])
        written.append((forest.vocabulary[symbol] if symbol >= 0 else "") + (f"({below})" if below else ""))
    return [written[node] for node in (dag.roots if nodes is None else nodes)]


def targets(forest):
    return list(
        zip(terms(forest, forest.marks.nodes), (forest.classes[code] for code in forest.targets), strict=True)
    )


def conllu(*rows):
    """Each row is an id, a form, a part of speech and a head; or a line as it is."""
    line = "{}\t{}\t_\t{}\t_\t_\t{}\t_\t_\t_".format
    return "\n".join(row if isinstance(row, str) else line(*row) for row in rows) + "\n"


SENTENCES = conllu(
    "# newdoc",
    "# Mood = good",
    (1, "We", "PRON", 4),
    ("2-3", "don't", "_", "_"),
    (2, "do", "AUX", 4),
    (3, "n't", "_", 4),
    (4, "like", "VERB", 0),
    ("4.1", "like", "VERB", "_"),
    (5, "#", "SYM", 6),
    (6, "New York", "PROPN", 4),
    "",
    "",
    (1, "Yes", "INTJ", 0),
    (2, "no", "INTJ", 0),
)


def test_conllu():
    forest = from_conllu(SENTENCES, target="UPOS", lowercase=True)
    assert terms(forest) == ["like(we,do,n't,new york(#))", "(yes,no)"]
    assert targets(forest)[:4] == [("we", "PRON"), ("do", "AUX"), ("#", "SYM"), ("new york(#)", "PROPN")]
    forest = from_conllu(
        SENTENCES.replace("\n", "\r\n").splitlines(keepends=True), symbol="upos", target="mood"
    )
    assert targets(forest) == [("VERB(PRON,AUX,_,PROPN(SYM))", "good")]


def test_tags_as_symbols():
    forest = from_brackets("( (S (NP (DT The) dog)\n  (VP (V ran))) )\n(X y)", tags=True, lowercase=True)
    assert terms(forest) == ["S(NP(DT(the),dog),VP(V(ran)))", "X(y)"] and not forest.classes


NODES = {
    "name": "f",
    "id": 1,
    "y": 2.0,
    "children": [{"name": "a", "y": "b"}, {"name": "g", "left": {"name": 3}}],
}


def test_json():
    assert terms(from_json('[["f", "X", ["g", "a", 1.0]], "b"]')) == ["f(X,g(a,1))", "b"]
    assert terms(from_json('["f", "X"]')) == ["f(X)"]
    text = '{"b": ["x", null, [1]], "y": true, "a": {"c": 1.5}}\n\n{\n"a": {"c": 1.5}, "b": ["x", null, [1]]}'
    forest = from_json(text, target="y")
    assert terms(forest) == ["{}(a(c=1.5),b(x,null,[](1)))"] * 2
    assert [name for _, name in targets(forest)] == ["true"]
    shared = from_json([NODES, NODES], symbol="name", target="y")
    assert targets(shared) == [("a", "b"), ("f(a,g(3))", "2")] * 2


def test_syntax_trees():
    code = f"def f(a):\n  'A long story that is no symbol.'\n  if a: return -a.b\n  else: g(1, '1', k=0x{'f' * 5000})"
    (function,) = ast.parse(code).body
    assert terms(from_ast(function)) == [
        "FunctionDef(f,arguments(.args(arg(a))),Expr(<str>),If(a,Return(UnaryOp(USub,Attribute(a,b))),"
        ".orelse(Expr(Call(g,1,'1',.keywords(keyword(k,<int>)))))))"
    ]
    assert terms(from_ast([ast.parse("x.y + 1", mode="eval").body], names=False)) == [
        "BinOp(Attribute(Name),Add,<int>)"
    ]


def cyclic_object():
    outer = {"a": []}
    outer["a"].append(outer)
    return [outer]


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: from_conllu("1 a _ X _ _ 0 _ _ _"), "Line 1: a word has 10 cells with tabs"),
        (lambda: from_conllu(conllu((1, "a", "X", 0), (1, "b", "X", 0))), "Line 2: expected word 2"),
        (lambda: from_conllu(conllu((1, "a", "X", 0), "# text")), "Line 2: a word has 10 cells"),
        (lambda: from_conllu(conllu("#", (1, "a", "X", 2))), "Line 2: the head must be 0 or one of"),
        (
            lambda: from_conllu(conllu((1, "a", "X", 0), (2, "a", "X", 3), (3, "a", "X", 2))),
            "Line 2: this word's",
        ),
        (lambda: from_conllu(SENTENCES, arity=3), "Line 7: this node has 4 children"),
        (lambda: from_conllu(SENTENCES, symbol="word"), "no column 'word'"),
        (lambda: from_conllu(SENTENCES, symbol="upos", target="upos"), "both the symbol and the target"),
        (lambda: from_json('{"a": 1}\n{"a": }'), "Line 2, position 7: this is cut off or is not JSON"),
        (lambda: from_json("1\n" + "[" * 10**6), "Line 2: this is nested too deeply"),
        (lambda: from_json("9" * 5000), "Line 1: this holds a number with too many digits"),
        (
            lambda: from_json('[1, {"a": [{"y": []}]}]', target="y"),
            "structure 2, at ['a'][0]: the target 'y'",
        ),
        (lambda: from_json([{"a": {1, 2}}]), "Structure 1, at ['a']: expected text"),
        (lambda: from_json([NODES, 3], symbol="name"), "Structure 2: expected an object"),
        (lambda: from_json(cyclic_object()), "deeper than the limit"),
        (lambda: from_ast("x = 1"), "Structure 1 must be a node as ast.parse gives"),
        (lambda: from_ast(ast.parse("\nf(a, b)"), arity=2), "Structure 1, line 2: this node has 3 children"),
    ],
)
def test_refusals_give_the_place(read, message, monkeypatch):
    monkeypatch.setattr(limits, "MOST_DEPTH", 50)
    with pytest.raises(bt.InputError, match=re.escape(message)):
        read()


def structure_or_refusal(read, place):
    try:
        forest = read()
    except bt.InputError as error:
        assert re.match(place, str(error))
        return None
    assert forest.levels.nodes == forest.nodes and forest.expanded().nodes == forest.sizes.sum()
    return forest


def damaged(texts, marks):
    """Sound texts, with a short stretch replaced."""
    edits = st.tuples(texts, st.floats(0, 1), st.integers(0, 3), st.text(marks, max_size=3))
    return edits.map(lambda e: e[0][: (at := int(e[1] * len(e[0])))] + e[3] + e[0][at + e[2] :])


HEADS = st.lists(st.integers(0, 4), min_size=1, max_size=5).map(
    lambda heads: conllu(*((k, "w", "X", head) for k, head in enumerate(heads, 1)))
)
KEYS = st.sampled_from(["name", "y", "children"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=2),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(KEYS, values),
    max_leaves=6,
)


@settings(max_examples=200)
@given(HEADS | damaged(HEADS | st.just(SENTENCES), "\t\n\r #-.012_²") | st.text(max_size=20))
def test_any_text_gives_dependency_trees_or_a_refusal(text):
    if forest := structure_or_refusal(lambda: from_conllu(text, target="form", symbol="upos"), r"Line \d+: "):
        words = len(re.findall(r"(?m)^[ \r]*[0-9]+[ \r]*\t", text))
        assert (forest.expanded().dag.symbols >= 0).sum() == words


@settings(max_examples=150)
@given(
    damaged(st.lists(VALUES, max_size=2).map(lambda each: "\n".join(map(json.dumps, each))), '[]{}",:\n\\1')
)
def test_any_text_gives_json_trees_or_a_refusal(text):
    for symbol in (None, "name"):
        structure_or_refusal(lambda: from_json(text, symbol=symbol, target="y"), r"Line \d+")  # noqa: B023


@settings(max_examples=200)
@given(st.text("(((()))  \n_aB", max_size=24) | damaged(st.just("( (S (NP a b)\n (V c)) )\n(X y)"), "() \n_"))
def test_any_text_gives_tagged_trees_or_a_refusal(text):
    structure_or_refusal(lambda: from_brackets(text, tags=True), r"Line \d+, position \d+: ")


KINDS = [kind for kind in vars(ast).values() if isinstance(kind, type) and issubclass(kind, ast.AST)]


def any_node(parts):
    """Any class of node, with anything in its fields, or nothing."""

    def build(kind, values):
        node = ast.AST.__new__(kind)
        vars(node).update(zip(kind._fields, values, strict=False))
        return node

    return st.builds(build, st.sampled_from(KINDS), st.lists(parts | st.lists(parts, max_size=2), max_size=4))


@settings(max_examples=150)
@given(
    st.recursive(
        st.none() | st.integers() | st.text(max_size=2) | st.binary(max_size=2), any_node, max_leaves=6
    ),
    st.booleans(),
)
def test_any_object_gives_a_syntax_tree_or_a_refusal(node, names):
    forest = structure_or_refusal(lambda: from_ast([node], names=names), "Structure 1 ")
    assert (forest is not None) == isinstance(node, ast.AST)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.integers(2, 5))
def test_groups_keep_the_children_in_order_and_are_balanced(counts, arity):
    trees = ["x"]
    for count in counts:
        trees.append(("f", *map(str, range(count - 1)), trees[-1]))
    forest = from_nested(trees).with_targets(range(len(trees)))
    narrow, number = grouped(forest, arity)
    assert narrow.levels.arity <= arity and (narrow.target_nodes == narrow.roots).all()

    def children(node, depth=1):
        for child in narrow.dag.children[narrow.dag.starts[node] : narrow.dag.starts[node + 1]]:
            yield from children(child, depth + 1) if narrow.dag.symbols[child] < 0 else [(child, depth)]

    for node in range(forest.nodes):
        own = number[forest.dag.children[forest.dag.starts[node] : forest.dag.starts[node + 1]]]
        found = list(children(number[node]))
        assert [child for child, _ in found] == list(own)
        assert all(arity ** (depth - 1) < max(len(own), 2) for _, depth in found)


def test_no_reader_limits_the_children():
    assert from_terms(f"f({'a,' * 999}a)").arity == from_brackets(f"(1 {'a ' * 1000})").arity == 1000


@pytest.mark.slow
def test_the_standard_librarys_modules_run_on_the_kernels():
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[::4]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        modules = []
        for path in paths:
            with tokenize.open(path) as file:
                modules.append(ast.parse(file.read()))
        forest, layer = from_ast(modules), Recursive("child-sum", 5, 19)
        x = torch.randn(len(forest.symbols), 5)
        assert forest.arity > 32 and layer.explain().startswith("Fused")
        torch.testing.assert_close(
            layer(forest, x).double(), layer.double()(forest, x.double()), atol=1e-4, rtol=0
        )
