"""No leak flatters a model, no code is invented, and the verdict says what a model is good for."""

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix
from sklearn import metrics as sk
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression

import backthrough as bt
from backthrough.cli import main
from backthrough.settings.text import TextSettings
from backthrough.tasks.shared.classification import summary
from backthrough.tasks.shared.thresholds import Rule
from backthrough.tasks.text import TextTask
from backthrough.tasks.text.baselines import chance_logits
from backthrough.tasks.text.linear import Tfidf, base_rates, regress

CATEGORIES = ["hope", "work", "fear"]


def figure(run, name):
    return pd.read_csv(run.path / "figures" / f"{name}.csv")


def noise(count, seed=0):
    rng = np.random.default_rng(seed)
    texts = [" ".join(f"w{word}" for word in rng.integers(0, 200, 8)) for _ in range(count)]
    return pd.DataFrame(rng.random((count, 3)) < 0.3, columns=CATEGORIES).assign(story=texts)


def test_a_doubled_file_of_random_codes_teaches_nothing(quick, tmp_path):
    once = noise(200)
    run = bt.compare_text(
        pd.concat([once, once.assign(story=once["story"].str.upper() + "!")]), **quick, out=tmp_path
    )
    assert run.scores["auroc"].max() < 0.6
    assert run.verdict.startswith("No gain was detected") and run.results["learned"] is False
    assert "rely on no model" in run.verdict and "--encoder" in run.results["advice"][-1]


@pytest.mark.parametrize(
    "options", [{"group": "person", "folds": 3}, {"split_column": "part", "group": "none"}]
)
def test_no_copy_of_a_test_text_is_trained_on_even_if_everyone_wrote_it(options):
    frame = noise(240).assign(person=np.arange(240) // 4, part=np.tile(["train", "train", "test"], 80))
    frame.loc[::4, "story"] = "no idea"
    frame.loc[1, "story"] = frame.loc[101, "story"]
    task = TextTask(frame, TextSettings(text="story", **options))
    for index in range(task.folds):
        train, validation, test = task.fold(index).split
        assert set(frame["story"][test]).isdisjoint(frame["story"][[*train, *validation]])
        assert len(test) == pytest.approx(80, abs=8) and len(train) > 80
    if task.folds > 1:
        assert any({1, 101} <= set(test) for test in task.tests)
        assert set(frame["story"][np.concatenate(task.fold(3).split)]) == set(frame["story"])


def test_unknown_codes_count_for_nothing(stories):
    marked = stories.astype({"hope": object})
    marked.loc[::3, "hope"] = "NA"
    fold = TextTask(marked, TextSettings(text="story", folds=2, embedding=4)).fold(0)
    model, rows = fold.new_model("gru", 4), fold.split.train
    next(fold.losses(model, rows[rows % 3 == 0])).backward()
    assert (model.head.bias.grad != 0).tolist() == [False, True, True]

    outcome, test = fold.baseline("tfidf"), fold.split.test
    given = np.column_stack([test % 3 > 0, *np.ones((2, len(test)), bool)])
    each = zip(stories[CATEGORIES].to_numpy()[test].T, outcome.arrays["decisions"].T, given.T, strict=True)
    expected = np.mean([sk.f1_score(truth[rows], codes[rows]) for truth, codes, rows in each])
    assert outcome.test["macro_f1"] == outcome.score.value == pytest.approx(expected)
    assert expected > 0.9


@pytest.mark.parametrize(("kind", "error"), [(np.float32, 5e-3), (csr_matrix, 0.1)])
def test_shares_of_raters_are_fitted_as_scikit_learn_fits_their_codings(kind, error):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((200, 3)) / 2 + 0.2
    codings = 2 * x[:, :2] + rng.standard_normal((2, 200, 2)) > [0, 1]
    shares = codings.mean(0)
    shares[150:, 1] = np.nan
    fitted = regress(kind(x), shares, 2)
    for at, count in enumerate([200, 150]):
        model = LogisticRegression(tol=1e-8).fit(np.vstack([x[:count]] * 2), codings[:, :count, at].ravel())
        found = [*fitted["weights"][:, at], fitted["bias"][at]]
        assert found == pytest.approx([*model.coef_[0], *model.intercept_], abs=error)


def test_the_features_are_scikit_learns():
    texts = ["der mann hofft", "der mann hoffte und hofft", "die frau übt und übt", "die frau übte"]
    tfidf, features = Tfidf.fit(texts)
    words = TfidfVectorizer(ngram_range=(1, 2), vocabulary=tfidf.terms, sublinear_tf=True)
    grams = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5), vocabulary=tfidf.grams, sublinear_tf=True)
    assert "hoff" in tfidf.grams
    assert features.toarray() == pytest.approx(
        np.hstack([each.fit_transform(texts).toarray() for each in (words, grams)])
    )


@pytest.mark.parametrize("choice", ["any", "one"])
def test_chance_reaches_the_best_f1_that_ignoring_the_text_can(choice):
    shares = np.array([0.6, 0.3, 0.1])
    truth, rule = np.eye(3, dtype=bool)[np.random.default_rng(1).choice(3, 6000, p=shares)], Rule(choice)
    logits = chance_logits(base_rates(truth.astype(float)), 6000, exclusive=choice == "one")
    found = summary(truth, rule.decide(logits, rule.thresholds(truth, logits)), logits)["macro_f1"]
    assert found == pytest.approx(1 / 3 if choice == "one" else np.mean(2 * shares / (1 + shares)), abs=0.015)


@pytest.mark.parametrize("choice", ["any", "one", "one or none"])
def test_matched_thresholds_give_as_many_codes_as_were_given(choice):
    rng = np.random.default_rng(0)
    truth = np.eye(4, dtype=bool)[rng.choice(4, 900, p=[0.6, 0.2, 0.05, 0.15])][:, : 3 + (choice == "one")]
    logits, rule = (
        (truth + rng.standard_normal(truth.shape)).astype(np.float32),
        Rule(choice, threshold="prevalence"),
    )
    assert rule.decide(logits, rule.thresholds(truth, logits)).sum(0) == pytest.approx(truth.sum(0), abs=2)


def test_by_default_a_weak_model_gives_about_as_many_codes_as_the_raters():
    rng = np.random.default_rng(0)
    codes = rng.random((2400, 3)) < [0.2, 0.15, 0.1]
    cued = rng.random(codes.shape) < np.where(codes, 0.6, 0.25)
    texts = [
        " ".join([*np.compress(row, CATEGORIES), text])
        for row, text in zip(cued, noise(2400)["story"], strict=True)
    ]
    frame = pd.DataFrame(codes, columns=CATEGORIES).assign(
        story=texts, part=["train", "validation", "test"] * 800
    )

    def ratio(**options):
        fold = TextTask(frame, TextSettings(text="story", split_column="part", **options)).fold(0)
        return fold.baseline("tfidf").arrays["decisions"].sum() / codes[2::3].sum()

    assert ratio() == pytest.approx(1, abs=0.2) and ratio(threshold="f1") > 1.5


@pytest.fixture(scope="module")
def mixed(stories, quick, tmp_path_factory):
    """Only `hope` can be learned, 40 texts wait to be coded, and one is empty."""
    frame = stories.drop(columns=["work", "picture"]).assign(fear=np.random.default_rng(1).random(240) < 0.25)
    frame.loc[0, "story"] = " "
    waiting = pd.DataFrame({"person": "new", "story": [f"der mann {word}" for word in range(40)]})
    out = tmp_path_factory.mktemp("mixed")
    return frame, bt.compare_text(
        pd.concat([frame, waiting]), **quick, group="person", threshold="f1", out=out
    )


def test_the_verdict_and_tables_follow_from_the_out_of_fold_file(mixed):
    frame, run = mixed
    coded = figure(run, "out-of-fold")
    assert coded["row"].tolist() == list(range(1, 241))
    assert coded["story"][1:].tolist() == frame["story"][1:].tolist()
    assert coded.loc[0, ["hope", "p(hope)"]].tolist() == [0, 0] and pd.isna(coded.loc[0, "hope (given)"])
    coded, usability = coded[1:], figure(run, "usability").set_index("Category")
    for name in ("hope", "fear"):
        assert usability["Kappa"][name] == pytest.approx(
            sk.cohen_kappa_score(coded[f"{name} (given)"], coded[name])
        )
    assert usability["Usable for"].tolist() == ["texts and totals", "nothing"]
    ratio = coded["fear"].sum() / coded["fear (given)"].sum()
    assert usability["Model's codes ÷ given"]["fear"] == pytest.approx(ratio)
    assert " only for 'hope':" in run.verdict
    assert all("usable only for 'hope'" in each for each in run.results["findings"][:2])
    errors = figure(run, "errors-by-category").set_index("Category").loc["fear"]
    assert errors["Specificity"] == pytest.approx(
        sk.recall_score(coded["fear (given)"], coded["fear"], pos_label=0)
    )
    assert run.results["learned"] is True


def test_the_curve_and_the_texts_to_code_next(mixed):
    _, run = mixed
    curve, texts = figure(run, "coded-texts"), figure(run, "code-next")
    assert curve["texts"].is_monotonic_increasing
    assert curve["macro_f1"].iloc[-1] == pytest.approx(run.scores.loc["tfidf", "macro_f1"])
    assert sorted(texts["row"]) == list(range(241, 281))
    first = run.predict(texts)[f"p({texts['in doubt'][0]})"]
    assert (first - 0.5).abs().min() == pytest.approx(abs(first[0] - 0.5), abs=1e-5)


def test_predict_takes_another_threshold_and_another_column(mixed, tmp_path, finished_run, wave):
    frame, run = mixed
    frame.rename(columns={"story": "answer"}).to_csv(tmp_path / "new.csv", index=False)
    flags = ["--text", "answer", "--threshold", "0.3", "--out", str(tmp_path / "coded.csv")]
    assert main(["predict", str(run.path), str(tmp_path / "new.csv"), *flags]) == 0
    coded = pd.read_csv(tmp_path / "coded.csv")
    assert coded["fear"].tolist() == (coded["p(fear)"] > 0.3).tolist()
    counts = [
        run.predict(frame, model="chance", threshold=rule)["fear"].mean() for rule in ("f1", "prevalence")
    ]
    assert counts == pytest.approx([1, 0.25], abs=0.15)
    with pytest.raises(bt.InputError, match="f1, prevalence or a probability"):
        run.predict(frame, threshold=50)
    with pytest.raises(bt.InputError, match="--threshold does not apply to a run of series"):
        bt.load(finished_run).predict(wave, threshold=0.5)


def test_one_class_a_text_has_a_confusion_matrix_and_an_empty_text_no_class(stories, quick, tmp_path):
    frame = stories[["story"]].assign(
        topic=np.select([stories["hope"] > 0, stories["fear"] > 0], ["hope", "fear"], "other")
    )
    run = bt.compare_text(frame, **quick, labels="topic", threshold="prevalence", out=tmp_path)
    names, coded = ["fear", "hope", "other"], figure(run, "out-of-fold")
    expected = sk.confusion_matrix(frame["topic"], coded[names].idxmax(axis=1))
    assert (
        figure(run, "confusion").pivot(index="true", columns="predicted").to_numpy().tolist()
        == expected.tolist()
    )
    for model in run.results["models"]:
        empty = run.predict(pd.DataFrame({"story": ["", "\u200b ", "hofft"]}), model=model)
        assert empty["class"].ne("").tolist() == [False, False, True]
        assert not empty[[*names, "p(hope)"]][:2].to_numpy().any()
