import gzip
import re

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import backthrough as bt
from backthrough.cli import main
from backthrough.settings.trees import TreesSettings
from backthrough.structure import from_brackets, from_nested, from_terms
from backthrough.tasks.trees import TreesTask, baselines, charts

COLUMNS = {"term": "term", "label": "first"}
QUICK = {"refit": False, "cells": "rnn", "seeds": 1, "hidden": 12, "embedding": 4, "quiet": True}


def term(rng, depth):
    if depth == 0 or rng.random() < 0.2:
        return str(rng.choice(["a", "b"]))
    return f"{rng.choice(['f', 'g'])}({term(rng, depth - 1)},{term(rng, depth - 1)})"


def terms(count, seed=0):
    """Each with its leftmost leaf, which a bag of symbols cannot tell."""
    rng = np.random.default_rng(seed)
    drawn = [term(rng, 3) for _ in range(count)]
    return pd.DataFrame({"term": drawn, "first": [re.search("[ab]", each)[0] for each in drawn]})


def task(data, **options):
    return TreesTask(data, TreesSettings(**options))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return bt.compare_trees(terms(400), **COLUMNS, **QUICK, epochs=15, out=tmp_path_factory.mktemp("trees"))


def test_a_cell_learns_what_the_baselines_cannot(run):
    assert run.best == "rnn"
    assert run.scores.accuracy["rnn"] > 0.95 > 0.85 > run.scores.accuracy["bag"]
    assert all(
        name in run.report.read_text("utf-8")
        for name in ("sharing", "accuracy-by-depth", "gradient-by-depth")
    )


@pytest.mark.parametrize("model", ["rnn", "bag", "majority"])
def test_the_score_is_that_of_the_saved_models_predictions(run, model):
    test = task(terms(400), **COLUMNS).fold(0).test
    predictions = bt.load(run.path).predict(test, model=model)
    hits = predictions["prediction"] == [test.classes[code] for code in test.targets]
    assert hits.mean() == pytest.approx(run.scores.accuracy[model])


def test_unseen_symbols_are_counted_and_extra_children_refused(run):
    predictions = run.predict(pd.DataFrame({"term": ["f(a,b)", "f(b,g(z,z))", "y"]}))
    assert list(predictions["prediction"][:2]) == ["a", "b"]
    assert list(predictions["unseen"]) == [0, 2, 1]
    assert "did not have 2 symbols, found in 2 structures" in str(predictions.attrs["notes"])
    with pytest.raises(bt.InputError, match="row 2, column 'term', position 5: this node has 3 children"):
        run.predict(pd.DataFrame({"term": ["a", "f(a,g(a,b,a))"]}))


def test_brackets_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows = "(1 (2 Not) (3 good))\n(3 (2 not) (1 bad))\n(3 (2 very) (3 good))\n(1 (2 very) (1 bad))\n"
    files = {
        "train.txt": rows * 8,
        "dev.txt": rows,
        "new.txt": "(_ NOT bad)\n(_ very bad)",
        "bare.txt": "(not bad)",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "test.gz").write_bytes(
        gzip.compress((rows + "(4 superb)").replace("\n", "\r\n").encode("utf-16"))
    )
    command = (
        "compare trees train.txt --validation dev.txt --test test.gz --cells rnn,lraam --seeds 1 --hidden 12"
    )
    assert (
        main(
            [
                *command.split(),
                "--keep-copies",
                "--embedding=4",
                "--epochs=60",
                "--learning-rate=0.05",
                "--mode=batch",
            ]
        )
        == 0
    )
    run = bt.load("runs/train")
    assert run.scores.loc["rnn", ["accuracy", "root_accuracy"]].tolist() == pytest.approx([12 / 13, 4 / 5])
    assert any("missed 1 test target" in note for note in run.results["notes"])
    assert list(run.predict("new.txt", model="rnn")["prediction"]) == ["3", "1"]
    assert main(["predict", "runs/train", "bare.txt"]) == 2
    assert "Begin each with _" in capsys.readouterr().err


def test_drawn_parts_share_no_structure_and_the_vocabulary_is_trainings():
    names = [f"s{k}" for k in range(20)] * 3
    split = task(from_terms(names).with_targets([k % 2 for k in range(60)])).fold(0)
    assert [len(part) for part in (split.train, split.validation, split.test)] == [42, 9, 9]
    assert split.validation.unseen.all() and split.test.unseen.all()
    assert len(split.preparation.vocabulary) == 14


@pytest.mark.parametrize(("mode", "updates"), [("batch", 1), ("online", 70), ("mini-batch", 3)])
def test_modes(mode, updates):
    split = task(from_nested(range(100)).with_targets([0, 1] * 50), mode=mode).fold(0)
    batches = split.batches(np.random.default_rng(0))
    assert len(batches) == updates
    assert sorted(np.concatenate([batch.symbols for batch in batches])) == list(range(70))


def test_the_bag_is_scikit_learns_logistic_regression(monkeypatch):
    monkeypatch.setattr(baselines, "_ITERATIONS", 500)
    table = terms(60)
    labels = table["term"].str.count("a") % 3
    forest = from_terms(table["term"]).with_targets(labels)
    counts = np.stack([table["term"].str.count(symbol) for symbol in forest.vocabulary], 1)
    sizes = counts.sum(1, keepdims=True)
    features = np.hstack([counts / np.sqrt(sizes), np.log(sizes)])
    theirs = LogisticRegression(C=0.5, tol=1e-8).fit(features, labels).predict_proba(features)
    (ours,) = baselines.bag_regressions(forest, (2.0,))
    bag = baselines.BASELINES[-1].predictor(baselines.Job(len(forest.vocabulary), None), ours)
    np.testing.assert_allclose(bag(forest, forest.roots).softmax(1), theirs, atol=2e-3)


def test_the_gradient_by_depth_falls_as_a_linear_chains_must():
    split = task(terms(30), **COLUMNS, embedding=1).fold(0)
    network = split.new_model(split.preparation.load_cell("rnn"), 1)
    with torch.no_grad():
        network.recursive.cell.encode.weight[:] = torch.tensor([0, 0.1, 0.1])
        network.recursive.cell.encode.bias[:] = 0
        network.head.weight[:] = torch.tensor([[1.0], [0.0]])
    chain = from_terms("f(" * 250 + "a" + ")" * 250).recoded(split.preparation.vocabulary)
    frame = charts.gradient_by_depth(network, chain)
    np.testing.assert_allclose(frame["log10"], -np.arange(251), atol=1e-4)


def test_structures_too_large_to_expand(tmp_path):
    doublings = ["a"]
    for _ in range(1100):  # as trees, the last have more nodes than a float64 can count
        doublings.append(("f", doublings[-1], doublings[-1]))
    forest = from_nested(doublings[::50]).with_targets([0, 1] * 11 + [0])
    run = bt.compare_trees(forest, **QUICK, epochs=1, out=tmp_path)
    assert run.scores.notna().all(axis=None)
    assert run.predict(forest, model="bag").notna().all(axis=None)


def test_labels_as_people_save_them(tmp_path):
    (tmp_path / "t.csv").write_text("Term;Label\nf(a,b);1,0\nNA;0\nf(b,a);\n007; 1\nf(a,a);0\nf(b,b);1\n")
    made = task(
        tmp_path / "t.csv",
        term="term",
        label="label",
        test=tmp_path / "t.csv",
        validation=tmp_path / "t.csv",
        keep_copies=True,
    )
    assert made.fold(0).preparation.vocabulary == ["007", "NA", "a", "b", "f"]
    assert made.fold(0).train.targets.tolist() == [1, 0, 1, 0, 1]
    assert "Left out 1 row with no label, the first at line 4." in made.notes


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            'term,first\na,x\n"f(a",y\n',
            COLUMNS,
            "t.csv, line 3, column 'term', position 2: this '(' is never",
        ),
        ("term,first\na,x\n", {}, "name its columns with --term and --label"),
        ("term,first\na,x\n", {"term": "term"}, "both --term and --label"),
        ("term,first\na,x\nb,x\nc,x\nd,x\n", COLUMNS, "one class"),
        ("term,first\na,x\nb,y\n", COLUMNS, "cannot be split"),
        ("term,first\n" + "".join(f"s{k},c{k}\n" for k in range(300)), COLUMNS, "the limit is 200"),
        ("(1 a)\n(2 (1 a) (1 b)))\n", {}, "t.csv, line 2, position 16: this ')' closes nothing"),
        ("(_ a)\n", {}, "No structure has a target"),
        ("\n", {}, "t.csv is empty"),
        ("(1 a)\n", {"mode": "online", "batch_size": 4}, "takes no --batch-size"),
    ],
)
def test_refusals(tmp_path, content, options, message):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(bt.InputError, match=re.escape(message)):
        task(tmp_path / "t.csv", **options)


def test_root_accuracy_is_over_whole_structures():
    made = task(from_brackets(f"(1 (0 a) (0 w{k}))" for k in range(10)))
    scores = made.fold(0).baseline("majority").test
    assert (scores["accuracy"], scores["root_accuracy"]) == pytest.approx((2 / 3, 0))
