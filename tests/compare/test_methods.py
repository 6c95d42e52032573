"""The methods paragraph names what a run did, and nothing else."""

import re

import pytest
from samples import KINDS, compare_sample, task_of

from backthrough.figures import load_page
from backthrough.tasks import task_class

OTHER_MODELS = {
    "lstm",
    "rnn",
    "lraam",
    "blend",
    "ets",
    "seasonal",
    "persistence",
    "tfidf",
    "ridge",
    "boosted",
    "rocket",
}
# These words describe each sample's data and inputs, and these others would not.
INPUTS = {
    "series": (["of level, rain", "the time of day"], ["day of week", "time of year", "future values"]),
    "text": (
        ["160 texts in 2 categories", "40 groups", "Embeddings were learned"],
        ["raters", "encoder", "Gruber"],
    ),
    "trees": (["structures, validation", "2 classes", "6 symbols"], ["LRAAM"]),
    "events": (["Training has 22 pieces", "4 distinct events"], []),
    "logs": (["Training has 22 cases", "order in which the cases began", "time since"], ["frame", "sampled"]),
    "sequences": (
        ["53 sequences of 4 to 9 steps", "missing values of y", "were groups"],
        ["time step", "log-mel"],
    ),
}


def pairs_in(methods):
    listing = re.search(r"at the 5% level[^:.]*: (.*?)\. ", methods)
    clauses = [clause.split(" against ") for clause in listing[1].split("; ")] if listing else []
    return {(first, second) for first, others in clauses for second in re.split(", | and ", others)}


def pairs_tested(run):
    return {(each["first"], each["second"]) for each in run.results["comparisons"] if each["p"] is not None}


@pytest.mark.slow
@pytest.mark.parametrize("task", KINDS)
def test_one_cell_with_one_seed_and_no_blend(task, tmp_path, monkeypatch):
    monkeypatch.setattr(task_class(task_of(task)), "blends", False)
    run = compare_sample(task, tmp_path, cells="gru", epochs=1)
    page, models = load_page(run.path), run.results["models"]
    methods, words = page.methods, set(re.findall(r"[\w-]+", page.methods))

    assert set(models) <= words and not (OTHER_MODELS - set(models)) & words
    assert (
        f"The cell was gru (8 units, {models['gru']['weights']:,} weights). It was fitted with one seed"
        in methods
    )
    present, absent = INPUTS[task]
    assert [each for each in present if each not in methods] == []
    assert [each for each in [*absent, "over seeds", "same batches", "cells"] if each in methods] == []
    assert pairs_in(methods) == pairs_tested(run) != set()
    assert ("variance over folds" in methods) == (task == "text")
    assert ("leaves out the noise of training" in methods) == (task != "text")
    assert not re.search("best cell|gru is the best", run.verdict)
    if task == "text":
        assert any("no score for lstm" in words for section in page.sections for words in section.paragraphs)


def test_several_cells_their_blend_and_the_tests_that_could_not_be_made(sample_run):
    methods, results = load_page(sample_run.path).methods, sample_run.results
    assert ("The blend was" in methods) == ("blend" in results["models"])
    assert pairs_in(methods) == pairs_tested(sample_run)
    assert ("too few seeds" in methods) == any(each["p"] is None for each in results["comparisons"])
