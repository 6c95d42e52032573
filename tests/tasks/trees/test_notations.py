"""Each notation gives the trees that the same terms give."""

import ast
from pathlib import Path

import newick
import pandas as pd
import pytest

import backthrough as bt
from backthrough.settings.trees import TreesSettings
from backthrough.structure import from_brackets, from_nested, limits
from backthrough.structure.notations import read_cells
from backthrough.tasks.trees.reading import read_source

CASES = Path(__file__).with_name("cases")
TABLE = {"term": "tree", "label": "label"}


def read(data, **options):
    settings = TreesSettings(**options)
    return read_source(data, settings, settings, labelled=True).forest


def nested(forest):
    dag, nodes = forest.dag, []
    for at, symbol in enumerate(dag.symbols):
        children = [nodes[child] for child in dag.children[dag.starts[at] : dag.starts[at + 1]]]
        name = forest.vocabulary[symbol] if symbol >= 0 else None
        nodes.append((name, *children) if children else name)
    return [nodes[root] for root in dag.roots]


def cells(*texts):
    return nested(read_cells(list(texts), None, False, lambda at: f"Row {at + 1}")[0])


def column(name):
    return pd.read_csv(CASES / name)["tree"]


def test_tuples_are_read_as_python_reads_them():
    forest = read(CASES / "tuples.csv", **TABLE)
    assert (forest.sizes.sum(), forest.vocabulary) == (834, ("add", "mul", "x", "y", "z"))
    assert nested(forest) == [*map(ast.literal_eval, column("tuples.csv"))]


def test_newick_is_read_as_the_newick_library_reads_it():
    def plain(node):
        return (node.name, *map(plain, node.descendants)) if node.descendants else node.name

    expected = [plain(newick.loads(text)[0]) for text in column("newick.csv")]
    assert len(expected) == 80 and nested(read(CASES / "newick.csv", **TABLE)) == expected


def test_s_expressions():
    trees = nested(read(CASES / "s_expressions.csv", **TABLE))
    assert (len(trees), trees[0][:2], trees[3][:2]) == (80, ("add", "now"), ("let", (None, ("v", "x"))))


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["'x'", '["f", "a, (b", ["g", 1]]', "('it\\'s',)"], ["x", ("f", "a, (b", ("g", "1")), "it's"]),
        (["(('a', 'b'), 'c')"], [(None, ("a", "b"), "c")]),
        (["(a:1e-3, 'b c'[&x=1,y=2]:2,(d,)95:1)root;", "x;"], [("root", "a", "b c", (None, "d", None)), "x"]),
        (["(f\u00a0x\u00a0y)"], [("f", "x", "y")]),
        (["(a:1,b:2)"], [(None, "a", "b")]),
        (["('slice', 'x', '1:2, :')"], [("slice", "x", "1:2, :")]),
        (
            ["x", '(say "a (b) c" ())', "((f x) (g y))"],
            ["x", ("say", '"a (b) c"', None), (None, ("f", "x"), ("g", "y"))],
        ),
        (["( (S (, ,) (CD 1,000)))", "(, ,)"], [("S", (",", ","), ("CD", "1,000")), (",", ",")]),
    ],
)
def test_other_shapes(texts, expected):
    assert cells(*texts) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(a,(b,c))", "could be Newick or tuples"),
        ("('a', ('b', 'c')", "position 1: this bracket is never closed"),
        ("('a', 'b' 'c')", "position 11"),
        ("('a', 'b']", "position 10"),
        ("('a', 'b'), 'c'", "position 11"),
        ("((a:1,b:2):1,c:", "position 1: this '.' is never closed"),
        ("(a,b);(c,d);", "position 6"),
        ("(a,b c);", "position 6"),
        ("(Homo sapiens:1,Pan:2);", "does not fit a Newick tree"),
    ],
)
def test_a_fault_is_named_by_its_place(text, message):
    with pytest.raises(bt.InputError, match=f"Row 1.*{message}"):
        cells(text)


@pytest.mark.parametrize(("opening", "end"), [("('f', ", ""), ("(a,", ";")])
def test_depth_has_a_limit_and_needs_no_recursion(monkeypatch, opening, end):
    text = opening * 5000 + "'x'" + ")" * 5000 + end
    assert read_cells([text], None, False, str)[0].dag.heights.max() == 5000
    monkeypatch.setattr(limits, "MOST_DEPTH", 100)
    with pytest.raises(bt.InputError, match="deeper than the limit"):
        cells(text)


def test_tuples_in_a_file_are_not_taken_for_labelled_brackets(tmp_path):
    (path := tmp_path / "trees.txt").write_text("\n".join(column("tuples.csv")))
    with pytest.raises(bt.InputError, match=r"tuples or Newick.*--term"):
        read(path)


def test_words_in_brackets():
    forest = read(path := CASES / "bracketed_words.txt")
    plain = from_brackets(pd.Series([path.read_text()]).replace(r"\((\w+)\)", r"\1", regex=True)[0])
    assert len(forest) == 60 and nested(forest) == nested(plain)
    assert (forest.classes, forest.targets.tolist()) == (plain.classes, plain.targets.tolist())
    assert nested(from_brackets("(NN ( Cat ) )", tags=True)) == nested(from_nested([("NN", "Cat")]))


def test_conllu_plus(tmp_path):
    forest = read(CASES / "plus.conllup", label="upos")
    assert (len(forest), nested(forest)[0], forest.classes) == (60, ("sees", "cat", "dog"), ("NOUN", "VERB"))
    (path := tmp_path / "own.conllup").write_text(
        "# global.columns = FORM HEAD MY:ROLE\ncat\t2\tagent\nsees\t0\t_\n"
    )
    own = read(path, label="MY:ROLE")
    assert (nested(own), own.classes) == ([("sees", "cat")], ("agent",))
