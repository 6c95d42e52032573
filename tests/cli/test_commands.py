import io
import shlex
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import backthrough as bt
from backthrough.cli import main
from backthrough.settings import TASKS, Execution, PredictOptions, flag, settings_class
from backthrough.settings.events import SampleOptions
from backthrough.settings.options import declarations

JOB = ["--target", "level", "--lookback", "6h", "--lead", "2h"]
SMALL = ["--cells=gru", "--hidden=8", "--seeds=2", "--epochs=2", "--windows=256", "--threads=1"]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return call


def test_help_needs_no_heavy_import():
    script = """
import sys
from backthrough.cli import main
main(["--help"])
main(["compare", "series", "--help"])
assert not {"torch", "pandas", "numpy"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert b"--lookback" in done.stdout


@pytest.mark.parametrize("command", [*(f"compare {task}" for task in TASKS), "demo", "predict", "sample"])
def test_every_setting_is_a_flag_with_help(run, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    name, *task = command.split()
    lines = run(name, *task, "--help")[1].splitlines()
    classes = [
        {"predict": PredictOptions, "sample": SampleOptions}.get(name, Execution),
        *map(settings_class, task),
    ]
    for option in (option for cls in classes for option in declarations(cls)):
        (line,) = (line for line in lines if line[1:].split()[:1] == [flag(option)])
        assert ". " in line.replace("...", "")


def test_the_command_equals_the_function_and_shows_its_work(run, wave, finished_run):
    status, out, err = run("compare", "series", wave, *JOB, *SMALL)
    made, expected = bt.load("runs/wave"), bt.load(finished_run)
    assert (status, err) == (0, "")
    pd.testing.assert_frame_equal(made.scores, expected.scores)
    for text in (*made.results["notes"], "gru, seed 1: validation MAE", "left)"):
        assert text in out
    assert "\x1b" not in out and "\r" not in out
    (row,) = (line.split() for line in out.splitlines() if line.startswith("ridge "))
    assert float(row[1]) == pytest.approx(made.scores.loc["ridge", "mae"], abs=1e-3)
    report, verdict, command = filter(None, out.splitlines()[-5:])
    assert (report, verdict) == (f"Report: {made.report}", made.verdict.replace("`", ""))
    assert run(*shlex.split(command.removeprefix("Next: backthrough")))[0] == 0


def test_the_next_command_can_be_pasted_and_says_what_it_needs(run, wave):
    table = pd.read_csv(wave).assign(open=lambda table: table.index % 7 // 5)
    table.loc[len(table) - 2 :, "level"] = None
    table.to_csv("it's $1.csv", index=False)
    _, out, _ = run("compare", "series", "it's $1.csv", *JOB, *SMALL, "--known=open", "--out=-a run")
    when, _, command = out.splitlines()[-1].partition(": backthrough")
    assert when == "Next, once the file has future rows that give 'open'"
    assert run(*shlex.split(command))[0] == 0


def test_a_terminal_gets_bars_and_a_column_name_stays_text(run, wave, tmp_path, monkeypatch):
    name = "[/bold] :smile: level"
    pd.read_csv(wave).rename(columns={"level": name}).to_csv("odd.csv", index=False)
    for variable, value in {
        "FORCE_COLOR": "1",  # Rich before 14 knows only this one.
        "TTY_COMPATIBLE": "1",
        "TTY_INTERACTIVE": "1",
        "TERM": "xterm",
        "COLUMNS": "60",
    }.items():
        monkeypatch.setenv(variable, value)
    status, out, _ = run("compare", "series", "odd.csv", "--target", name, *JOB[2:], *SMALL)
    assert status == 0 and name in out and "All fits" in out and "…" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.csv", *JOB], "absent.csv"),
        (["WAVE", "--target", "levle", *JOB[2:]], "'level'"),
        (["WAVE", *JOB[:2], "--lookback", "900h", *JOB[4:]], "--lookback"),
        (["WAVE", *JOB[2:]], "--target is required"),
        (["WAVE", *JOB, "--epoks", "3"], "--epochs"),
        (["WAVE", *JOB, "--seeds", "many"], "--seeds"),
        (["WAVE", *JOB, "--epochs", "1.5"], "--epochs must be a whole number"),
        ([*JOB, "WAVE"], "FILE is required, and goes before the flags"),
        (["WAVE", *JOB, "--sheet", "gauge", "name"], "Did not expect 'name'"),
        (["WAVE", *JOB, "--out", ""], "--out cannot be empty"),
        (["WAVE", *JOB, "--cells", "gur"], "no cell 'gur'"),
        (["WAVE", *JOB, "--hidden", "1000000"], "--hidden"),
        (["WAVE", *JOB, "--device", "abacus"], "--device abacus"),
        (["WAVE", *JOB, "--config", "absent.toml"], "absent.toml"),
        (["WAVE", *JOB, "--config", "WAVE"], "not TOML"),
        (["WAVE", *JOB, "--out", "WAVE"], "is a file"),
    ],
)
def test_a_refusal_is_one_message_before_any_training(run, wave, tmp_path, arguments, message):
    status, out, err = run("compare", "series", *[wave if each == "WAVE" else each for each in arguments])
    assert (status, out) == (2, "")
    assert message in err and err.count("\n") == 1
    assert not list(tmp_path.iterdir())


def test_predict_writes_csv_to_a_pipe_or_a_file(run, wave, finished_run):
    expected = bt.load(finished_run).predict(wave, model="gru", replay=True)
    status, out, _ = run("predict", finished_run, wave, "--model", "gru", "--replay")
    assert status == 0
    assert run("predict", finished_run, wave, "--model", "gru", "--replay", "--out", "new/a.csv")[:2] == (
        0,
        "",
    )
    for written in (io.StringIO(out), "new/a.csv"):
        assert pd.read_csv(written)["level"].tolist() == pytest.approx(expected["level"].tolist())


def test_predict_never_replaces_its_data_or_misnames_a_file(run, wave, finished_run, tmp_path):
    shutil.copy(wave, "data.csv")
    assert run("predict", finished_run, "data.csv", "--out", "./data.csv")[0] == 2
    assert run("predict", finished_run, "data.csv", "--out", "forecast.xlsx")[0] == 2
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"data.csv": wave.read_bytes()}


def test_report_and_export_need_only_the_folder(run, finished_run, tmp_path):
    pytest.importorskip("onnxruntime")
    moved = shutil.copytree(finished_run, tmp_path / "moved")
    (moved / "report.html").unlink()
    status, out, _ = run("report", "moved")
    assert status == 0 and bt.load(moved).verdict.replace("`", "") in out
    assert (moved / "report.html").read_bytes() == (finished_run / "report.html").read_bytes()
    assert run("export", "moved", "--out", "moved/results.json")[0] == 2
    status, out, _ = run("export", "moved")
    assert (
        status == 0 and "ONNX Runtime" in out and (moved / "export" / f"{bt.load(moved).best}.onnx").exists()
    )


@pytest.mark.slow
def test_the_demo_runs_twice(run):
    for again in (False, True):
        status, out, _ = run(
            "demo", *SMALL[:2], "--seeds=1", "--epochs=1", "--lookback=6h", "--batch-size=512"
        )
        assert (status, "already holds" in out) == (0, again)
        assert f"Report: {bt.load('runs/demo').report}" in out.splitlines()


@pytest.mark.slow
def test_the_memory_demo_gains_by_the_advice_that_it_gave(run):
    status, out, _ = run("demo", "memory", "--threads=1")
    first, second = (bt.load(f"runs/demo-memory/{name}") for name in ("first", "advised"))
    assert status == 0 and "`--cells gru,lstm --init chrono`" in " ".join(first.results["advice"])
    assert (list(second.settings["cells"]), second.settings["init"]) == (["gru", "lstm"], "chrono")
    before, after = first.scores["rmse"], second.scores["rmse"]
    assert before["rnn"] > 0.9 * before["mean"] and after["gru"] < 0.2 * before["mean"]
    assert out.index("gradient vanishes") < out.index("gradient holds") and "overfits" not in out
    named = pd.read_csv(second.path / "figures/uses-inputs.csv").query("shown")["input"]
    assert set(named) == {"reading", "marked"}
