"""Rows that nobody has coded are no examples of a text without codes."""

import numpy as np
import pandas as pd
import pytest

import backthrough as bt
from backthrough.settings.text import TextSettings
from backthrough.tasks.text.corpus import read_corpus

CODES = np.random.default_rng(0).random((240, 2)) < 0.5
CODES[[99, 139, 200, -1]] = True
LAYOUTS = {
    "marks": lambda codes: (
        {"hope": np.where(codes[:, 0], "x", ""), "fear": np.where(codes[:, 1], 1, None)},
        {},
    ),
    "names": lambda codes: (
        {"codes": [";".join(np.array(["a", "b"])[row]) for row in codes]},
        {"labels": "codes"},
    ),
    "classes": lambda codes: ({"class": [["", "a", "b"][row.sum()] for row in codes]}, {"labels": "class"}),
}


def read(codes, layout="marks", **options):
    columns, flags = LAYOUTS[layout](codes)
    frame = pd.DataFrame({"text": [f"text {row}" for row in range(len(codes))], **columns})
    return read_corpus(frame, TextSettings(text="text", **flags, **options))


def coded_until(start, end=240):
    return CODES & ~np.isin(np.arange(240), range(start, end))[:, None]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_blank_end_of_a_sheet_is_not_yet_coded(layout):
    corpus = read(coded_until(140), layout)
    assert (len(corpus.texts), len(corpus.uncoded)) == (140, 100)
    assert len(read(coded_until(140), layout, blank_runs="no").texts) == len(read(CODES, layout).texts) == 240


def test_rare_codes_leave_long_runs_by_chance():
    for seed in range(10):
        assert len(read(np.random.default_rng(seed).random((400, 2)) < 0.02).texts) == 400


def test_a_run_inside_the_sheet_or_after_sorted_codes_is_asked_about():
    for codes in (coded_until(100, 200), CODES[np.lexsort(~CODES.T)]):
        with pytest.raises(bt.InputError, match=r"--blank-runs uncoded.*--blank-runs no"):
            read(codes)
    assert len(read(coded_until(100, 200), blank_runs="uncoded").texts) == 140


def test_a_rater_who_stopped_early_gave_no_further_noes():
    marks = np.where(CODES[:, 0], "x", "")
    frame = pd.DataFrame({"text": "word", "anna": marks, "ben": [*marks[:140], *[""] * 100]})
    assert read_corpus(frame, TextSettings(text="text", rater="anna,ben")).targets[:, 0].tolist() == [
        *CODES[:, 0]
    ]
