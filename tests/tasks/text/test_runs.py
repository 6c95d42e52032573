import csv

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

import backthrough as bt
from backthrough.cli import main
from backthrough.runs import FitKey, RunFolder
from backthrough.settings.text import TextSettings
from backthrough.tasks.text import TextTask

pytestmark = pytest.mark.slow

CATEGORIES = ["hope", "work", "fear"]
MODELS = ["gru", "lstm", "blend", "tfidf", "chance", "majority"]


def figure(run, name):
    return pd.read_csv(run.path / "figures" / f"{name}.csv")


def test_the_cells_learn_and_every_model_is_scored(run):
    assert list(run.scores.index) == MODELS
    assert run.scores["macro_f1"][:4].min() > 0.9
    assert run.scores.loc["majority", ["sensitivity", "specificity", "auroc"]].tolist() == [0, 1, 0.5]
    assert len(figure(run, "hypotheses")) == 4
    assert "At equal specificity" in run.report.read_text("utf-8")


def test_the_tables_follow_from_each_folds_decisions(run, stories):
    tests, folder = TextTask(stories, TextSettings.from_dict(run.settings)).tests, RunFolder(run.path)
    coded = stories.copy()
    for fold, rows in enumerate(tests):
        decisions = folder.read_fit(FitKey("tfidf", fold, None))[0].outcome.arrays["decisions"]
        coded.loc[rows, CATEGORIES] = decisions.astype(int)
    f1 = [
        f1_score(stories[CATEGORIES].iloc[rows], coded[CATEGORIES].iloc[rows], average="macro")
        for rows in tests
    ]
    assert run.scores.loc["tfidf", "macro_f1"] == pytest.approx(np.mean(f1)) and np.mean(f1) < 1

    def shown(name, query, index, value="value"):
        return figure(run, name).query(f"model == 'tfidf' and {query}").set_index(index)[value].to_dict()

    right = (coded[CATEGORIES] == stories[CATEGORIES]).groupby(stories["picture"]).mean()
    assert shown("categories", "score == 'accuracy'", "category") == pytest.approx(right.mean().to_dict())
    assert shown("strata", "score == 'accuracy'", "stratum") == pytest.approx(right.mean(axis=1).to_dict())
    matrix = shown("matrix-accuracy", "accuracy >= 0", ["stratum", "category"], "accuracy")
    assert matrix == pytest.approx(right.stack().to_dict())

    given, found = (frame.groupby("person")[CATEGORIES].sum() for frame in (stories, coded))
    sensitivity = ((given > 0) & (found > 0)).sum() / (given > 0).sum()
    assert shown("dichotomised", "score == 'sensitivity'", "category") == pytest.approx(sensitivity.to_dict())

    x, y = (totals["hope"] + totals["work"] for totals in (given, found))
    offset = (x.mean() - y.mean()) ** 2 - (x - y).var() / len(x)  # ICC(2,1) for two raters, from moments
    assert shown("icc", "scale == 'drive'", "scale", "icc")["drive"] == pytest.approx(
        2 * x.cov(y) / (x.var() + y.var() + offset)
    )


@pytest.mark.parametrize("model", MODELS[:4])
def test_a_loaded_run_codes_new_texts(run, model):
    texts = ["Der Mann HOFFT und übt.", "die prüfung fürchtet der mann", "der mann sitzt am tisch", ""]
    new = pd.DataFrame({"person": ["007", "007", "7", "7"], "Story": texts})
    loaded = bt.load(run.path)
    coded = loaded.predict(new, model=model)
    assert coded[CATEGORIES].to_numpy().tolist() == [[1, 1, 0], [0, 0, 1], [0, 0, 0], [0, 0, 0]]
    assert coded["p(hope)"].idxmax() == 0
    assert (totals := loaded.totals(coded)).iloc[:, :7].to_dict("list") == {
        "person": ["007", "7"],
        "texts": [2, 2],
        "words": [10, 5],
        "hope": [1, 0],
        "work": [1, 0],
        "fear": [1, 0],
        "drive": [2, 0],
    }
    summed = coded.groupby("person", sort=False)[["p(hope)", "p(work)"]].sum().to_numpy()
    assert totals["expected hope"].to_numpy() == pytest.approx(summed[:, 0], abs=1e-4)
    assert totals["expected drive"].to_numpy() == pytest.approx(summed.sum(1), abs=1e-4)
    assert loaded.totals(loaded.predict(new[["Story"]], model=model)) is None


def test_classes_with_cut_off_texts_in_batches_of_whole_groups(stories, quick, tmp_path):
    classes = stories[["person", "story"]].assign(topic=np.where(stories["hope"], "words", "story"))
    classes.loc[:1, "story"] += " und" * 30
    options = {"labels": "topic", "group": "person", "batches": "group", "max_tokens": 20}
    run = bt.compare_text(classes, **quick | options, out=tmp_path)
    assert any("first 20 tokens of 2 longer texts" in note for note in run.results["notes"])
    assert run.scores.loc["majority", "accuracy"] == pytest.approx(1 - stories["hope"].mean(), abs=0.01)

    coded = run.predict(classes, model="gru")
    assert coded.columns.is_unique and coded["story"].tolist() == classes["story"].tolist()
    assert (coded["class"] == classes["topic"]).mean() > 0.95
    assert coded.filter(like="p(").sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-5)


def test_heckhausens_scheme_from_the_command_line_with_texts_that_look_like_code(stories, tmp_path, capsys):
    script, formula = "<script>alert(1)</script>", "=HYPERLINK(A1)"
    rng = np.random.default_rng(0)
    names = ["NS", "IS", "ES", "P", "A+", "NF", "IF", "EF", "C", "A-", "F", formula, "ST"]
    frame = pd.DataFrame(rng.random((240, 13)) < 0.2, columns=names).astype(int)
    frame["person"], frame["picture"] = "@" + stories["person"], script + stories["picture"]
    frame["story"] = f"{formula} {script} " + stories["story"]
    frame["part"] = np.repeat(["train", "validation", "test"], 80)
    frame.loc[160:, "P"] = 0
    data, folder, out = (str(tmp_path / name) for name in ("coded.csv", "run", "new.csv"))
    frame.to_csv(data, index=False)

    flags = "--text story --group person --stratum picture --split-column part --scales heckhausen"
    small = "--cells gru --hidden 8 --embedding 8 --seeds 1 --epochs 1 --threads 1"
    assert main(["compare", "text", data, *flags.split(), *small.split(), "--out", folder]) == 0
    assert "240 texts in 12 categories" in capsys.readouterr().out
    assert main(["predict", folder, data, "--out", out]) == 0

    coded, totals = pd.read_csv(out), pd.read_csv(tmp_path / "new-totals.csv")
    assert coded["hope of success"].equals(coded[["NS", "IS", "ES", "P", "A+", "ST"]].sum(axis=1))
    assert totals["fear of failure"].tolist() == coded.groupby("person")["fear of failure"].sum().tolist()

    praise = figure(bt.load(folder), "categories").query("category == 'P' and model == 'gru'")
    assert praise["score"][praise["value"].isna()].tolist() == ["sensitivity"]  # undefined, and not 0

    page = (tmp_path / "run/report.html").read_text(encoding="utf-8")
    assert script not in page and "&lt;script&gt;alert(1)&lt;/script&gt;" in page
    written = [*tmp_path.glob("new*.csv"), *tmp_path.glob("run/figures/*.csv")]
    cells = {
        cell
        for path in written
        for row in csv.reader(path.read_text("utf-8-sig").splitlines())
        for cell in row
    }
    assert f"'{formula}" in cells
    assert not [cell for cell in cells if cell.startswith(("=", "@"))]
