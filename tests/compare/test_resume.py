import errno
import json
import os
import random
import shutil
import time

import pandas as pd
import pytest
from samples import compare_sample, kind_of

import backthrough as bt
from backthrough.cli import main
from backthrough.compare.fitter import Fitter
from backthrough.runs import FitKey, RunFolder

pytestmark = pytest.mark.slow


@pytest.fixture
def folder(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def fitted(monkeypatch):
    """The keys of the fits that are made."""
    keys, fit = [], Fitter.fit
    monkeypatch.setattr(Fitter, "fit", lambda self, key, *rest: keys.append(key) or fit(self, key, *rest))
    return keys


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def command(wave, options, out):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    return ["compare", "series", str(wave), *flags, f"--out={out}", "--quiet"]


def test_a_finished_run_is_reprinted_even_if_the_data_has_moved(wave, small, folder, fitted, tmp_path):
    before = contents(folder)
    bt.compare_series(shutil.copy(wave, tmp_path / "moved.csv"), **small, out=folder)
    assert not fitted and contents(folder) == before


@pytest.mark.parametrize("lost", ["models/gru.fold0.seed1.safetensors", "figures/scores.csv"])
def test_only_what_is_missing_is_made_again(wave, small, folder, finished_run, fitted, numbers, lost):
    (folder / lost).unlink()
    bt.compare_series(wave, **small, out=folder)
    assert fitted == ([FitKey("gru", 0, 1)] if "gru" in lost else [])
    assert (folder / lost).exists() and numbers(folder) == numbers(finished_run)


def test_every_task_resumes_to_the_same_numbers(sample_run, fitted, numbers, tmp_path):
    folder = shutil.copytree(sample_run.path, tmp_path / "run")
    for lost in (
        folder / "results.json",
        *folder.glob("models/lstm.fold0.*"),
        *folder.glob("models/blend.*"),
    ):
        lost.unlink()
    compare_sample(kind_of(sample_run), folder)
    assert fitted == [FitKey("lstm", 0, 0)] and numbers(folder) == numbers(sample_run.path)


def test_killed_at_ten_random_moments_it_resumes_to_the_same_numbers(
    wave, small, processes, numbers, tmp_path
):
    def files(folder):
        return sum(len(names) for _, _, names in os.walk(folder))

    options, out = small | {"seeds": 8}, tmp_path / "killed"
    unbroken = bt.compare_series(wave, **options, out=tmp_path / "unbroken").path
    # Time is told by the files written, which on any machine spreads the kills over fits and report.
    for moment in sorted(random.Random(0).sample(range(1, files(unbroken) - 2), 10)):
        process = processes.Process(target=main, args=(command(wave, options, out),))
        process.start()
        while process.is_alive() and files(out) < moment:
            time.sleep(0.002)
        process.kill()
        process.join()
        assert process.exitcode < 0
    assert numbers(bt.compare_series(wave, **options, out=out).path) == numbers(unbroken)
    assert files(out) == files(unbroken)


@pytest.mark.parametrize(
    ("failure", "status", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 2, "No space left"),
        (KeyboardInterrupt(), 130, "resume"),
    ],
)
def test_a_full_disk_or_ctrl_c_in_a_write_loses_only_that_fit(
    wave, small, finished_run, numbers, tmp_path, monkeypatch, capsys, fitted, failure, status, message
):
    def fsync(descriptor):
        if FitKey("gru", 0, 1) in fitted:
            raise failure

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert main(command(wave, small, tmp_path)) == status
    assert message in capsys.readouterr().err
    assert not list(tmp_path.rglob("*seed1*"))
    with pytest.raises(bt.InputError, match="not finished"):
        bt.load(tmp_path)
    fitted.clear()
    assert numbers(bt.compare_series(wave, **small, out=tmp_path).path) == numbers(finished_run)
    assert fitted == [FitKey("gru", 0, 1)]


def test_other_settings_or_data_are_refused_and_nothing_is_touched(wave, small, folder, tmp_path):
    before = contents(folder)
    with pytest.raises(bt.InputError, match=r"--lookback was 6h and is now 7h.*--overwrite"):
        bt.compare_series(wave, **small | {"lookback": "7h"}, out=folder)
    (tmp_path / "wave.csv").write_text(wave.read_text().replace(",10.", ",11.", 1))
    with pytest.raises(bt.InputError, match="the data has changed"):
        bt.compare_series(tmp_path / "wave.csv", **small, out=folder)
    with pytest.raises(bt.InputError, match=r"no file.*absent.csv"):
        bt.compare_series(tmp_path / "absent.csv", **small, out=folder)
    with pytest.raises(bt.InputError, match="levle"):
        bt.compare_series(wave, **small | {"target": "levle"}, out=folder, overwrite=True)
    assert contents(folder) == before


def test_overwrite_replaces_the_run_and_keeps_other_files(wave, small, folder):
    (folder / "figures" / "mine.svg").write_text("mine")
    (folder / "settings.json").write_text("")
    frame, options = pd.read_csv(wave), small | {"seeds": 1, "out": folder}
    run = bt.compare_series(frame, **options, overwrite=True)
    assert run.settings["seeds"] == 1 and not list(folder.rglob("*seed1*"))
    assert (folder / "figures" / "mine.svg").read_text() == "mine"

    assert bt.compare_series(frame.copy(), **options).results == run.results
    frame.loc[7, "level"] += 1e-9
    with pytest.raises(bt.InputError, match="the data has changed"):
        bt.compare_series(frame, **options)


@pytest.mark.parametrize("name", ["settings.json", "models/mine.json", "figures/plot.png"])
def test_files_that_are_not_a_run_are_never_overwritten(wave, small, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(bt.InputError, match="not a run folder"):
        bt.compare_series(wave, **small, out=tmp_path, overwrite=True)
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def test_a_second_process_is_refused_until_the_first_dies(wave, small, processes, tmp_path):
    endless = small | {"epochs": 10**6, "patience": 10**6}
    first = processes.Process(target=main, args=(command(wave, endless, tmp_path),))
    first.start()
    try:
        while first.is_alive() and not (tmp_path / "settings.json").exists():
            time.sleep(0.01)
        for overwrite in (False, True):
            with pytest.raises(bt.InputError, match="Another process"):
                bt.compare_series(wave, **endless, out=tmp_path, overwrite=overwrite)
    finally:
        first.kill()
        first.join()
    with RunFolder(tmp_path).writing():
        assert not (tmp_path / "results.json").exists()


@pytest.mark.parametrize(
    "name",
    [
        "settings.json",
        "results.json",
        "preparation.json",
        "preparation.safetensors",
        "models/gru.fold0.seed0.json",
        "models/gru.fold0.seed0.safetensors",
    ],
)
@pytest.mark.parametrize(
    "damage",
    [lambda b: b[: len(b) // 2], lambda b: b"", lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:]],
    ids=["cut", "empty", "one bit"],
)
def test_a_damaged_file_is_named(wave, small, folder, name, damage):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(bt.InputError, match=f"{os.path.basename(name)} is damaged"):
        bt.compare_series(wave, **small, out=folder)
    with pytest.raises(bt.InputError, match=f"{os.path.basename(name)} is damaged"):
        bt.load(folder).predict(wave, model="gru", seed=0)


@pytest.mark.parametrize("name", ["settings.json", "results.json"])
def test_a_newer_format_is_refused(wave, small, folder, name):
    (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"format": 4}))
    for attempt in (lambda: bt.load(folder), lambda: bt.compare_series(wave, **small, out=folder)):
        with pytest.raises(bt.InputError, match=r"format 4.*Upgrade"):
            attempt()


def test_another_version_may_not_finish_a_run(wave, small, folder, monkeypatch):
    monkeypatch.setattr("backthrough.compare.comparison.__version__", "99")
    (folder / "results.json").unlink()
    with pytest.raises(bt.InputError, match="Finish it with that version"):
        bt.compare_series(wave, **small, out=folder)
