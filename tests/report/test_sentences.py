"""Every sentence is held to the table that it names, on random results and on each task's own."""

import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from backthrough.cells import CELLS
from backthrough.figures import load_page
from backthrough.report.scores import scores_section
from backthrough.report.terms import TERMS
from backthrough.report.training import training_section
from backthrough.settings import TASKS
from backthrough.stats import Contender, Metric, Subject, describe, judge, score_losses
from backthrough.stats.wording import MEANINGS
from backthrough.tasks import task_class
from backthrough.wording import Sentence

MAE = Metric("mae", "MAE")
METRICS = [
    MAE,
    Metric("rmse", "RMSE"),
    Metric("rmsse", "RMSSE"),
    Metric("joint_nll", "joint NLL", "nats a frame"),
    Metric("accuracy", "accuracy", higher_is_better=True),
    Metric("macro_f1", "macro-F1", higher_is_better=True),
]
OPENINGS = ["Use {}", "Keep coding by hand, as even {} cannot yet replace a coder"]
NUMBER = re.compile(r"(?<![\w.-])-?(\d[\d,]*(?:\.(\d+))?)(%?)(?![\w-])")
CONVENTIONS = re.compile(r"`.*?`|'.*?'|out of 1|95% interval|[\d.]+ is the usual bar|The \d+% intervals")


def random_results(rng):
    """Make a verdict of any kind, and the words of any task."""
    metric, cases = rng.choice(METRICS), rng.choice([3, 8, 30, 30, 30])
    size, spread = 1 if metric.higher_is_better else 10 ** rng.uniform(-3, 6), rng.choice([0, 0.01, 0.2, 0.2])
    seeds, luck = rng.choice([1, 3, 3]), rng.choice([0, 0.2])

    def model(name, kind, fits, level, **more):
        error = level + spread * rng.uniform(-1, 1)
        errors = (error + rng.normal(0, rng.choice([0, 0.02, 0.1]), (fits, cases))).clip(0, 1)
        values, chosen = size * errors, size * (error + luck * rng.uniform(-1, 1))
        if metric.higher_is_better:
            values, chosen = 1 - values, 1 - chosen
        test = {"mae": 7 * error * rng.uniform(0.8, 1.2), metric.key: values.mean()} if fits else {}
        scores = [*map(score_losses, values)]
        return Contender(name=name, kind=kind, validation=chosen, scores=scores, test=test, **more)

    field = []
    for name in rng.choice(["rnn", "lstm", "gru", "mamba", "Own"], rng.integers(1, 6), replace=False):
        lost = rng.choice([0, 1, seeds], p=[0.8, 0.1, 0.1])
        field.append(model(str(name), "cell", seeds * (lost < seeds), 0.4, diverged=int(lost)))
    if rng.random() < 0.6:
        field.append(model("blend", "blend", 1, 0.35, seeded=False))
    for name in rng.choice(["ridge", "summary", "pretrained"], rng.integers(1, 3), replace=False):
        field.append(model(str(name), "baseline", 1, 0.4))
    for name in rng.choice(["persistence", "majority", "mean"], rng.integers(0, 3), replace=False):
        field.append(model(str(name), "baseline", 1, rng.choice([0.3, 0.4, 0.7, 0.7]), trivial=True))
    subject = Subject(
        target=str(rng.choice(["", "river level (m)", "how likely are you to come back to us", "a\n`b`"])),
        measure=MAE if metric.key == "rmsse" else None,
        leak=str(rng.choice(["", "", "what may be groups"])),
        use=Sentence(rng.choice(OPENINGS)),
    )
    return judge(field, metric), subject


def tables_of(verdict, subject):
    models = {
        each.name: {
            "kind": each.kind,
            "test": each.test,
            "validation": {verdict.metric.key: each.validation} if each.scores else {},
            "fits": max(len(each.scores), each.diverged),
            "diverged": each.diverged,
        }
        for each in verdict.contenders
    }
    scores = scores_section(
        verdict, subject.measure, [verdict.metric, *filter(None, [subject.measure])], models
    )
    figures = [*scores.figures, *training_section(pd.DataFrame(), "", models).figures]
    return scores.paragraphs, {figure.name: figure for figure in figures}


def held_by(figure, sentence):
    """List a figure's numbers: those in its words, and in the rows of the models that the sentence can mean."""
    data, words = figure.data, f"{figure.title} {figure.note}"
    numbers = data.select_dtypes("number")
    found = [float(each.replace(",", "")) for each, _, _ in NUMBER.findall(words)]
    if figure.name == "usability":  # Its sentences give means and counts of the categories.
        uses = [data["Usable for"].str.contains(use).sum() for use in ("texts", "totals")]
        found += [*numbers.mean(), len(data), *uses]
    if figure.name == "learning":
        curve = data[(data["model"] == sentence.split()[0]) & (data["part"] != "Training loss")].set_index(
            "epoch"
        )
        loss = curve["loss"]
        half = loss.iloc[: (len(loss) + 1) // 2]
        return [loss.idxmin(), loss.min(), loss.iloc[-1] / loss.min() - 1, 1 - loss.min() / half.min()]
    return [*found, *numbers.to_numpy(float).ravel()]


def check_numbers(sentence, names, figures):
    held = np.abs([value for name in names for value in held_by(figures[name], sentence)])
    for written, decimals, percent in NUMBER.findall(CONVENTIONS.sub("", sentence)):
        off = np.abs(np.append(held, 100 * held if percent else []) - float(written.replace(",", "")))
        assert (off <= 0.5001 * 10.0 ** -len(decimals)).any(), f"{written} is not in {names}: {sentence}"


def check_claims(text, verdict, figures):
    """Read each claim back from the words, and look it up in the tables alone."""
    scores = figures["results"].data.set_index("Model")
    tests = figures["tests"].data if "tests" in figures else pd.DataFrame(columns=["Pair", "Finding"])
    finding = {
        frozenset(pair.split(" − ")): found
        for pair, found in zip(tests["Pair"], tests["Finding"], strict=True)
    }
    best, kinds = scores.index[0], {each.name: each.kind for each in verdict.contenders}
    cells = [name for name in scores.dropna(subset=scores.columns[0]).index if kinds[name] == "cell"]
    among_cells = [found for pair, found in finding.items() if pair <= {*cells}]
    if named := re.search(r"(?:Use|as even|still uses) (?:the )?(\w+)", text):
        assert named[1] == best
    if rival := re.search(r"(network that led on validation data|simple rival), (\w+)", text):
        simple = scores.iloc[:, 0][[kinds[name] == "baseline" for name in scores.index]].map(
            verdict.metric.loss
        )
        assert rival[2] == cells[0] if rival[1] != "simple rival" else simple[rival[2]] == simple.min()
        claims = {
            "[Ii]t clearly beats": f"{best} is better",
            "clearly loses|and clearly beats": f"{rival[2]} is better",
            "cannot tell the two apart": "no detectable difference",
            "too few test cases to judge": "not tested",
        }
        assert [found for words, found in claims.items() if re.search(words, text)] == [
            finding[frozenset([best, rival[2]])]
        ]
    if saved := re.search(r"(\d+)% (less|more) than", text):
        assert float(saved[1]) * (1 if saved[2] == "less" else -1) == round(
            scores.filter(like="saved").iloc[0, 0]
        )
    for winners, losers in re.findall(
        r"(?:matters:|;)(?: on test data)? ([\w ]+?)(?: alone)? beats? ([\w ]+)", text
    ):
        for winner, loser in ((a, b) for a in winners.split(" and ") for b in losers.split(" and ")):
            assert "several" in winner + loser or finding[frozenset([winner, loser])] == f"{winner} is better"
    if "clearly beats another" in text:
        assert "no detectable difference" in among_cells and not any("better" in each for each in among_cells)
    if "to show whether" in text:
        assert {*among_cells} == {"not tested"}
    if "gains" in figures:
        every = pd.concat([figures["gains"].data, tests])
        bar = every["Pair"].iloc[0].split(" − ")[1]
        won = {
            pair.split()[0]
            for pair, found in every[["Pair", "Finding"]].to_numpy()
            if pair.endswith(f"− {bar}") and found == f"{pair.split()[0]} is better"
        }
        assert ("rely on no" in text) == (not won)
        assert "may be luck" not in text or best not in won


KINDS = (
    "may be too good|No gain was|too little test data|cannot rule out|still uses|It clearly beats|clearly loses|"
    "two apart|too few test cases|may be luck|more than|No other cell|matters:|beats another|more seeds|"
    "cases are too few|alone beats|diverged for every|several|Use pretrained|Use the blend"
)


def test_the_verdict_of_any_results_is_short_and_agrees_with_its_tables():
    rng, met = np.random.default_rng(0), Counter()
    for at in range(600):
        verdict, subject = random_results(rng)
        sentences, details = describe(verdict, subject)
        text = " ".join(sentences)
        assert len(re.findall(r"[.?!](?: |$)", text)) == len(sentences) <= 4 and len(text.split()) <= 70, text
        assert not re.search(r"\b(nan|inf|None|undefined)\b|[{}]|  ", text), text
        assert ("may be too good" in sentences[0]) == bool(subject.leak)
        assert ("rely on no" in sentences[bool(subject.leak)]) == (
            bool(verdict.bar) and not verdict.learned and bool(verdict.gains)
        )
        assert all(each.figures for each in sentences[bool(subject.leak) :])
        kinds = re.findall(KINDS, text)
        if at % 5 == 0 or any(met[kind] < 5 for kind in kinds):  # The tables take most of the time.
            paragraphs, figures = tables_of(verdict, subject)
            for sentence in (*sentences, *details, *paragraphs):
                check_numbers(sentence, sentence.figures, figures)
            check_claims(" ".join([*sentences, *details]), verdict, figures)
            met.update(kinds)
    assert {*met} == {*KINDS.split("|")}


def test_a_verdict_quotes_one_measure_and_never_rounds_a_share_up_to_perfect():
    accuracy = Metric("accuracy", "accuracy", higher_is_better=True)
    noise = np.random.default_rng(0).normal(0, 0.01, (2, 30))
    field = [
        Contender(
            name=name, kind=kind, validation=nll, scores=[score_losses(nll + each)], test={"accuracy": right}
        )
        for (name, kind, nll, right), each in zip(
            [("gru", "cell", 0.2, 0.9996), ("transitions", "baseline", 0.4, 0.99996)], noise, strict=True
        )
    ]
    first, second, _ = describe(judge(field, Metric("nll", "NLL")), Subject(measure=accuracy))[0]
    assert first.endswith("it is right 99.96% of the time.")
    assert second.startswith("Judged by NLL, it clearly beats") and second.endswith(
        "right 99.996% of the time."
    )


def test_a_sentence_that_strays_from_its_table_is_caught():
    field = [
        Contender(
            name=name,
            kind="baseline",
            validation=level,
            scores=[score_losses([level] * 6)],
            test={"mae": level},
        )
        for name, level in {"ridge": 1.234, "ets": 2}.items()
    ]
    _, figures = tables_of(judge([field[0], replace(field[1], kind="cell")], MAE), Subject())
    check_numbers("It misses by 1.23.", ["results"], figures)
    with pytest.raises(AssertionError):
        check_numbers("It misses by 1.24.", ["results"], figures)


def test_a_tasks_sentences_agree_with_their_tables(sample_run):
    page = load_page(sample_run.path)
    figures = {figure.name: figure for section in page.sections for figure in section.figures}
    assert len(page.verdict) <= 4 and len(sample_run.verdict.split()) <= 70
    assert {*page.verdict} <= {*page.sources}
    assert not any("could not be measured" in each for each in page.findings)
    for sentence, names in page.sources.items():
        check_numbers(sentence, names, figures)


def test_every_model_has_a_meaning():
    from backthrough.tasks.events.logs.preparation import LogPreparation

    preparations = [LogPreparation, *(task_class(task).preparation_class for task in TASKS)]
    assert {baseline.name for each in preparations for baseline in each.baselines} <= {*MEANINGS}
    assert {*CELLS} <= {*TERMS}
