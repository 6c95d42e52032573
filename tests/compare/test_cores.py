"""Small fits run side by side, if there is enough work, unless the user has said otherwise."""

import pytest
import torch

import backthrough as bt
from backthrough.compare import cores, dispatch
from backthrough.compare.comparison import _prepare
from backthrough.compare.request import read_request


@pytest.fixture
def job(small, monkeypatch):
    monkeypatch.setattr(cores, "memory_limit", lambda: 1 << 50)
    monkeypatch.setattr(cores, "FEWEST_UPDATES", 96)  # Three fits have two epochs of 16 batches.
    return {name: value for name, value in small.items() if name != "threads"} | {"seeds": 3}


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (64, {}, (3, 21)),
        (4, {"seeds": 9}, (4, 1)),
        (2, {}, (2, 1)),
        (1, {}, (None, None)),
        (8, {"epochs": 1}, (None, None)),
        (8, {"seeds": 1}, (None, None)),
        (8, {"weights": 300_000, "hidden": None}, (None, None)),
        (8, {"jobs": 1}, (1, None)),
        (8, {"threads": 2}, (None, 2)),
    ],
)
def test_the_jobs_and_their_threads(wave, job, count, options, expected, monkeypatch):
    monkeypatch.setattr("backthrough.compare.fitter.Fitter.rehearse", lambda *_: None)
    request = read_request("series", wave, job | options)
    fitter, _ = _prepare("series", wave, request)
    monkeypatch.setattr(torch, "get_num_threads", lambda: count)
    chosen = cores.side_by_side(fitter, request.execution)
    assert (chosen.jobs, chosen.threads) == expected
    monkeypatch.setattr(cores, "memory_limit", lambda: 1)
    cramped = cores.side_by_side(fitter, request.execution)
    assert cramped.threads == chosen.threads and cramped.jobs in (None, 1)


@pytest.mark.slow
def test_they_give_the_numbers_of_one_process(wave, job, numbers, tmp_path, monkeypatch):
    alone = bt.compare_series(wave, **job, threads=1, out=tmp_path / "alone")
    started, in_processes, before = [], dispatch._in_processes, torch.get_num_threads()
    monkeypatch.setattr(
        dispatch, "_in_processes", lambda *given: started.append(given[2:4]) or in_processes(*given)
    )
    torch.set_num_threads(4)
    try:
        together = bt.compare_series(wave, **job, out=tmp_path / "together")
    finally:
        torch.set_num_threads(before)
    assert started[0] == (3, 1) and numbers(together.path) == numbers(alone.path)
