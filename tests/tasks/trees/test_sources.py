"""Each kind of file, of target and of split goes through the task."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge

import backthrough as bt
from backthrough.cli import main
from backthrough.figures import load_page
from backthrough.settings.trees import TreesSettings
from backthrough.structure import from_nested, from_terms
from backthrough.tasks.shared.targets import Numbers
from backthrough.tasks.trees import TreesTask, baselines
from backthrough.tasks.trees.pool import Pool

# The sizes are those of the other tests of this task, whose kernels then serve.
QUICK = {"refit": False, "cells": "rnn", "seeds": 1, "hidden": 12, "embedding": 4, "quiet": True}


def task(data, **options):
    return TreesTask(data, TreesSettings(**options))


def pool(path, text, **options):
    path.write_text(text, "utf-8")
    settings, notes = TreesSettings(**options), []
    return Pool.read(path, settings, "numbers" if settings.target else settings.kind, notes), " ".join(notes)


def differences(count):
    """A bag of symbols cannot tell what is taken from what."""
    a, b, c = np.random.default_rng(0).integers(0, 8, (3, count))
    terms = [f"sub({x},sub({y},{z}))" for x, y, z in zip(a, b, c, strict=True)]
    return pd.DataFrame({"term": terms, "value": 1000 + 2.5 * (a - b + c)})


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    out = tmp_path_factory.mktemp("numbers")
    return bt.compare_trees(
        differences(300), term="term", label="value", **QUICK | {"refit": True}, epochs=20, folds=2, out=out
    )


def test_numbers_are_a_regression_in_their_own_units(regression):
    scores, table = regression.scores, differences(300)
    assert regression.best == "rnn" and "typically miss by" in regression.verdict
    assert scores.rmse["rnn"] < 0.4 * scores.rmse["bag"] < 0.4 * scores.rmse["mean"]
    assert scores.rmse["mean"] == pytest.approx(table["value"].std(), rel=0.03)
    predictions = bt.load(regression.path).predict(table)
    assert list(predictions) == ["structure", "term", "prediction", "low", "high", "unseen"]
    assert (predictions["prediction"] - table["value"]).abs().mean() < 1.5


def test_the_report_of_a_regression_over_folds(regression):
    page = load_page(regression.path)
    figures = {figure.name: figure.data for section in page.sections for figure in section.figures}
    points = figures["predicted-against-true"].query("model == 'rnn'")
    assert sorted(points["true"]) == sorted(differences(300)["value"])
    errors = points["predicted"] - points["true"]
    by_depth = figures["rmse-by-depth"].set_index("model")
    assert by_depth.rmse["rnn"] == pytest.approx(np.sqrt(np.square(errors).mean()), rel=1e-3)
    assert len(figures["gradient-by-depth"]) == 3
    assert all(words in page.methods for words in ("2 folds", "(bag)", "(mean)", "on all the data"))
    assert not re.search("class|softmax|accuracy", page.methods)


def test_folds_test_each_structure_once_and_learn_nothing_from_it():
    made = task(from_terms([f"s{k}" for k in range(20)] * 2).with_targets(np.arange(40) % 20 + 0.5), folds=4)
    assert sorted(made.pool.truth[np.concatenate(made.division.tests)]) == sorted(np.arange(40) % 20 + 0.5)
    for index in range(4):
        fold = made.fold(index)
        assert fold.test.unseen.all() and fold.validation.unseen.all()
        assert fold.train.targets.mean() == pytest.approx(0, abs=1e-12)
    assert not len(made.fold(4).test)


def test_the_bag_for_numbers_is_scikit_learns_ridge(monkeypatch):
    monkeypatch.setattr(baselines, "_ITERATIONS", 500)
    rng = np.random.default_rng(0)
    trees = [("f", *rng.choice([*"abc"], size)) for size in rng.integers(1, 9, 80)]
    fold = task(from_nested(trees).with_targets(tree.count("a") + rng.normal() for tree in trees)).fold(0)
    train, symbols = fold.train, fold.preparation.vocabulary
    counts = np.stack(
        [train.dag.totals(train.dag.symbols == k)[train.dag.roots] for k in range(len(symbols))], 1
    )
    features = np.column_stack([counts, np.log(counts.sum(1))])
    (ours,) = baselines.bag_regressions(train, (2.0,), numbers=True, power=1.0)
    theirs = Ridge(2.0).fit(features, train.targets).predict(features)
    np.testing.assert_allclose(
        baselines.BASELINES[-1].predictor(baselines.Job(len(symbols), None), ours)(train, train.roots)[:, 0],
        theirs,
        atol=2e-3,
    )


@pytest.mark.parametrize(
    ("labels", "options", "values"),
    [
        (["1,5", "2", "NA", "3,25"], {}, [1.5, 2, 3.25]),
        ([str(k * k) for k in range(21)], {}, [k * k for k in range(21)]),
        ([str(k * k) for k in range(20)], {}, None),
        ([str(k) for k in range(104)] * 2, {}, None),
        ([f"{k * 7:03}" for k in range(30)], {}, None),
        (["0.5", "1.5"], {}, None),
        (["0.5", "1.5", "2.5"], {"kind": "classes"}, None),
        (["0.5", "1.5", "low"], {}, None),
        (["1", "2", "1"], {"kind": "numbers"}, [1, 2, 1]),
        (["1", "2", "1"], {"label": None, "target": "y"}, [1, 2, 1]),
    ],
)
def test_which_targets_are_numbers(tmp_path, labels, options, values):
    text = "t;y\n" + "".join(f"s{k};{label}\n" for k, label in enumerate(labels))
    found, notes = pool(tmp_path / "t.csv", text, **{"term": "t", "label": "y"} | options)
    assert (found.numbers is None) if values is None else list(found.truth) == values
    assert ("--kind classes" in notes) == (values is not None and not options)
    assert ("Left out 1 target with no number, such as 'NA'" in notes) == ("NA" in labels)


def test_the_named_columns_settle_a_delimiter_that_terms_and_decimals_hide(tmp_path):
    text = "t;y\n" + "".join(f"f(g(a,b{k}),c);{k},5\n" for k in range(5))
    assert list(pool(tmp_path / "t.csv", text, term="t", target="y")[0].truth) == [0.5, 1.5, 2.5, 3.5, 4.5]


@pytest.mark.parametrize(
    ("labels", "classes"), [("0 1 NA 1", ("0", "1")), ("EU NA EU AS", ("AS", "EU", "NA"))]
)
def test_na_is_a_blank_among_numbered_classes_and_a_class_among_words(tmp_path, labels, classes):
    rows = [f"s{k}_{again},{label}\n" for k, label in enumerate(labels.split()) for again in range(10)]
    (tmp_path / "t.csv").write_text("t,y\n" + "".join(rows))
    assert tuple(task(tmp_path / "t.csv", term="t", label="y").fold(0).preparation.target.names) == classes


def test_an_accent_is_one_symbol_however_it_is_encoded():
    spellings = "b\u00e4r", "ba\u0308r"
    assert bt.structure.from_json([[word, {word: [word]}] for word in spellings]).nodes == 4
    assert (
        bt.structure.from_conllu("".join(f"1\t{w}\t_\t_\t_\t_\t0\t_\t_\t_\n\n" for w in spellings)).nodes == 1
    )


def test_numbers_at_every_node(tmp_path):
    (tmp_path / "t.txt").write_text("".join(f"({k}.5 (0.25 a) (-1e1 w{k}))\n" for k in range(10)))
    fold = task(tmp_path / "t.txt").fold(0)
    assert isinstance(fold.preparation.target, Numbers)
    assert list(fold.baseline("mean").test) == ["rmse", "mae", "r2", "coverage", "root_rmse"]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ('t,y\n"f(a,g(b))",p\n', {"term": "t", "label": "y"}),
        ('{"t": "f(a,g(b))", "y": "p"}\n', {"term": "t", "label": "y"}),
        ('# exported\n{"t": "f(a,g(b))", "y": "p"}\n', {"term": "t", "label": "y"}),
        ('t,y\n"( (f A\n(g b)) )",p\n', {"term": "t", "label": "y"}),
        ('{"id": 1, "t": ["f", "a", ["g", "b"]], "y": "p"}\n', {"term": "t", "label": "y"}),
        (
            json.dumps(
                [{"t": "f", "y": "p", "kids": [{"t": "a"}, {"t": "g", "kids": [{"t": "b"}]}]}], indent=1
            ),
            {"term": "t", "label": "y"},
        ),
        (
            "# y = p\n"
            + "".join(f"{k}\t{w}\t_\t_\t_\t_\t{h}\t_\t_\t_\n" for k, w, h in ("1A2", "2f0", "3g2", "4b3")),
            {"label": "y"},
        ),
    ],
)
def test_every_kind_of_file_gives_the_same_structure(tmp_path, text, options):
    forest, expected = pool(tmp_path / "data", text, **options)[0].forest, from_terms("f(a,g(b))")
    assert (forest.vocabulary, forest.classes, forest.target_nodes.tolist()) == (
        expected.vocabulary,
        ("p",),
        [3],
    )
    assert all(map(np.array_equal, forest.dag, expected.dag))


def test_with_tags_only_the_outermost_bracket_has_a_target(tmp_path):
    forest = pool(tmp_path / "t.mrg", "( (good (NP (NN Film))) )\n(bad no)", tags=True)[0].forest
    assert (forest.vocabulary, forest.classes) == (("NN", "NP", "film", "no"), ("bad", "good"))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1\ta\t_\tX\t_\t_\t0\t_\t_\t_\n", {}, "Give --label a filled column of CoNLL-U"),
        ("1\ta\t_\tX\t_\t_\t2\t_\t_\t_\n", {"label": "upos"}, "data, line 1: the head must be"),
        ('{"a": [1]}', {"label": "y"}, "No object has a value for 'y'"),
        ('{"t": [1], "y": 1}\n{"y": 2}', {"term": "t", "label": "y"}, "data, line 2: this has no 't'"),
        ('{"t": [1], "y": 1}\n{"t": [', {"term": "t", "label": "y"}, "data, line 2, position 8"),
        ("t,y\n(3 (2 a)),3\n(1 (2 b)),1\n", {"term": "t", "label": "y"}, "begins with its target"),
        (
            "t,y\n(S a),1\n(S a) (S b),2\n",
            {"term": "t", "label": "y"},
            "line 3, column 't' must hold one tree",
        ),
        ("t,y\na,1\nb,high\nc,2\n", {"term": "t", "target": "y"}, "many are not, such as 'high'"),
        ("t,y\na,1\n", {"label": "y"}, "both --term and --label"),
        ("(1 a)", {"label": "y"}, "leave out --label"),
        ("", {"label": "y"}, "data is empty"),
        ('# exported\n{"t": "f", "y": 1, "children": [{"t": "a"}]}', {"term": "t", "label": "y"}, "not JSON"),
        ("(1 a)\n(1 b)\n(1 c)\n(1 d)", {"kind": "numbers"}, "the same number"),
        ("(1 a)\n(2 b)\n(1 c)\n(2 d)\n(2 d)", {"folds": 5}, "only 4 distinct structures"),
        ("(1 a)", {"folds": 2, "test": "other"}, "--folds or --test, not both"),
    ],
)
def test_refusals(tmp_path, text, options, message):
    (tmp_path / "data").write_text(text)
    with pytest.raises(bt.InputError, match=re.escape(message)):
        task(tmp_path / "data", **options)


def test_every_node_is_predicted_as_its_own_subtree_is(regression):
    nodes = regression.predict(pd.DataFrame({"term": ["sub(1,sub(1,new))", "2"]}), nodes=True)
    assert nodes[["structure", "node", "parent", "symbol", "unseen"]].values.tolist() == [
        [1, 1, 0, "sub", 1],
        [1, 2, 1, "1", 0],
        [1, 3, 1, "sub", 1],
        [1, 4, 3, "1", 0],
        [1, 5, 3, "new", 1],
        [2, 1, 0, "2", 0],
    ]
    alone = regression.predict(pd.DataFrame({"term": nodes["subtree"]}))
    np.testing.assert_allclose(nodes["prediction"], alone["prediction"], rtol=1e-6)
    with pytest.raises(bt.InputError, match="give --nodes"):
        regression.predict(differences(1), replay=True)


def test_words_are_tagged_from_the_command_line_with_vectors_for_those_never_seen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, line = np.random.default_rng(0), "{}\t{}\t_\t{}\t_\t_\t{}\t_\t_\t_\n".format
    words = {
        f"{kind}{k}": sign + rng.normal(0, 0.1, 4)
        for kind, sign in (("noun", 1), ("verb", -1))
        for k in range(61)
    }
    (tmp_path / "v.txt").write_text(
        "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in words.items())
    )
    sentences = [
        line(1, f"{a}{k}", a, 2) + line(2, f"{b}{k}", b, 0) + line(3, f"{b}{k}", b, 2)
        for k, (a, b) in enumerate(rng.choice(["noun", "verb"], (60, 2)))
    ]
    (tmp_path / "t.conllu").write_text("\n".join(sentences))
    (tmp_path / "new.conllu").write_text(
        line(1, "Verb60", "_", 3) + line(2, "noun60", "_", 1) + line(3, "noun60", "_", 0)
    )
    command = "compare trees t.conllu --label upos --vectors v.txt --cells rnn --seeds 1 --hidden 12"
    assert main([*command.split(), "--epochs=20", "--out=r"]) == 0
    assert bt.load("r").scores.accuracy["rnn"] == 1 > bt.load("r").scores.accuracy["bag"]
    (tmp_path / "v.txt").unlink()
    assert main(["predict", "r", "new.conllu", "--nodes", "--out", "p.csv"]) == 0
    found = pd.read_csv("p.csv")[["node", "parent", "symbol", "prediction", "unseen"]].values.tolist()
    assert found == [[1, 3, "verb60", "verb", 2], [2, 1, "noun60", "noun", 1], [3, 0, "noun60", "noun", 3]]


@pytest.mark.slow
@pytest.mark.filterwarnings("error:Running on the reference")
def test_every_cell_reads_wide_nodes(tmp_path):
    rng = np.random.default_rng(0)
    trees = [("f", *rng.choice(["a", "b"], size)) for size in rng.integers(1, 60, 200)]
    forest = from_nested(trees).with_targets(tree.count("a") / (len(tree) - 1) for tree in trees)
    run = bt.compare_trees(forest, **QUICK | {"cells": "gru,child-sum,lraam"}, epochs=30, out=tmp_path)
    assert max(run.scores.rmse["gru"], run.scores.rmse["child-sum"]) < 0.8 * run.scores.rmse["mean"]
    assert "tree of groups" in load_page(run.path).methods
    wider = from_nested([("f", *["a"] * 500)])
    for model in run.results["models"]:
        assert len(bt.load(run.path).predict(wider, model=model, nodes=True).dropna()) == 501
