"""The stream of a run gives what `predict` gives for the sequence so far."""

import ctypes
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from samples import QUICK, compare_sample, sample
from stream_checks import COMPILERS, SANITISED, STRICT, needs_c, run, through_c, through_onnx

import backthrough as bt
from backthrough import cli

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
ONE_CELL = QUICK | {"cells": "gru"}


def prefixes(frame, name):
    return pd.concat([frame[:steps].assign(**{name: steps}) for steps in range(1, len(frame) + 1)])


@needs_c
@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_a_class_from_values_with_gaps(pooling, tmp_path, capsys):
    made = compare_sample("sequences", tmp_path / "run", cells="lstm", bidirectional=False, pooling=pooling)
    steps = sample("sequences", 9, seed=1).assign(y=lambda rows: rows["y"].mask(rows.index % 4 == 0))
    expected = made.predict(prefixes(steps, "trial"), model="lstm").filter(like="p(")
    x = steps[["x", "y"]].to_numpy(np.float32)
    np.testing.assert_allclose(made.stream(model="lstm")(x), expected, atol=1e-4)
    assert cli.main(["export", str(made.path), "--model", "lstm", "--out", str(tmp_path / "model.c")]) == 0
    assert "'fall', 'level', 'rise'" in capsys.readouterr().out.replace("\n", " ")
    np.testing.assert_allclose(through_c(tmp_path / "model.c", x), expected, atol=1e-4)
    assert cli.main(["export", str(made.path), "--model", "lstm", "--stream"]) == 0
    np.testing.assert_allclose(through_onnx(made.path / "export/lstm_stream.onnx", x), expected, atol=1e-4)


def test_the_codes_of_a_run_mean_missing(tmp_path):
    table = sample("sequences", 240)[["trial", "x", "y", "kind"]]
    table.loc[::17, "x"] = -999.9
    options = {"id": "trial", "label": "kind", "missing": "7", "bidirectional": False, "pooling": "max"}
    made = bt.compare_sequences(table, out=tmp_path / "run", **options | ONE_CELL)
    steps = pd.DataFrame({"x": [0.5, -999.9, 1, np.inf, 7, 0], "y": [1, 0.5, 7, -1, -np.inf, 0]})
    expected = made.predict(prefixes(steps, "trial"), model="gru").filter(like="p(")
    np.testing.assert_allclose(made.stream(model="gru")(steps), expected, atol=1e-4)


def test_a_number_at_each_step_of_uneven_times(tmp_path):
    rng, table = np.random.default_rng(0), sample("sequences", 240)[["trial", "x"]]
    table["at"], table["wear"] = rng.exponential(size=len(table)).cumsum(), rng.normal(50, 9, len(table))
    made = bt.compare_sequences(table, id="trial", time="at", target="wear", out=tmp_path / "run", **ONE_CELL)
    steps = table[table["trial"] == 0]
    expected = made.predict(steps, model="gru")[["prediction", "low", "high"]]
    x = np.column_stack([steps["x"], steps["at"].diff().fillna(123)])
    np.testing.assert_allclose(made.stream(model="gru")(x), expected, atol=1e-3)


@needs_c
def test_the_program_of_the_manual_names_a_sound(tmp_path):
    rate = 22050  # Its window has an odd number of samples.
    soundfile, rng = pytest.importorskip("soundfile"), np.random.default_rng(0)
    names = [tmp_path / f"{k}.wav" for k in range(30)]
    for k, name in enumerate(names):
        tone = 0.3 * np.sin(np.arange(rate // 100 * (9 + k % 4)) * (0.2 + 0.5 * (k % 2)))
        soundfile.write(name, tone + rng.normal(0, 0.01, len(tone)), rate)
    pd.DataFrame({"file": names, "pitch": ["a", "b"] * 15}).to_csv(
        index := tmp_path / "index.csv", index=False
    )
    options = {"files": "file", "label": "pitch", "bidirectional": False, "rate": rate}
    made = bt.compare_sequences(index, out=tmp_path / "run", **options | ONE_CELL)
    expected = made.predict(names[1], model="gru").filter(like="p(").to_numpy()[0]
    samples = soundfile.read(names[1])[0].reshape(-1, rate // 100)
    np.testing.assert_allclose(made.stream(model="gru")(samples)[-1], expected, atol=1e-4)
    source, program = made.export(tmp_path / "digits.c", model="gru"), tmp_path / "digit"
    run(COMPILERS[0], *STRICT, f"-I{tmp_path}", ROOT / "docs/digit.c", source, "-lm", "-o", program)
    assert run(program, names[1]).decode() == f"{expected.argmax()} ({expected.max():.2f})\n"


def test_the_next_event_of_a_log(tmp_path):
    made = compare_sample("logs", tmp_path / "run", cells="lstm")
    case = sample("logs", 9, seed=1).assign(ticket=0)
    case.loc[3, "activity"] = "new"
    expected = made.predict(prefixes(case, "ticket"), model="lstm")
    live = made.stream(model="lstm")
    numbers = {name: k for k in range(4) for name in "abcd" if f"{k} {name!r}" in live.notes[1]}
    y = live(
        np.column_stack([case["activity"].map(numbers).fillna(99), case["time"].diff().dt.total_seconds()])
    )
    np.testing.assert_allclose(y[:, -1], expected["p_end"], atol=1e-5)
    np.testing.assert_allclose(np.delete(y, -2, 1).max(1), expected["p_1"], atol=1e-5)


@needs_c
@pytest.mark.parametrize("panel", [False, True])
def test_a_forecast_from_one_window(panel, tmp_path):
    table = sample("series", 200).assign(level=lambda rows: rows["level"] + 1e6)
    options = {"target": "level", "lookback": 30, "horizon": 20, "windows": 256, "cells": "lstm"}
    if panel:
        table = pd.concat([table.assign(site="a"), table.assign(site="b */", level=table["level"] * 2)])
        options |= {"id": "site", "known": "rain", "quantiles": [0.25, 0.5], "cells": "mingru", "horizon": 3}
        options |= {"season": 25}  # It then has precedents.
    made, cell = bt.compare_series(table, out=tmp_path / "run", **QUICK | options), options["cells"]
    source = made.export(tmp_path / "model.c", model=cell)
    for compiler in COMPILERS:
        run(compiler, *STRICT, *SANITISED, "-DMODEL_SELF_TEST", source, "-lm", "-o", tmp_path / "test")
        assert b"agree with PyTorch" in run(tmp_path / "test")
    run(COMPILERS[0], "-shared", "-fPIC", source, "-lm", "-o", tmp_path / "model.so")
    session = onnxruntime.InferenceSession(made.export(tmp_path / "model.onnx", model=cell))
    rows = table[:130]
    given = {
        "history": rows[["level", "rain"]],
        "clock": rows["time"].to_numpy("datetime64[s]").astype(np.int64),
    }
    for series in [0, -1][: 1 + panel]:
        given |= {"known": table[["rain"]][130:133], "series": series}
        taken = {each.name for each in session.get_inputs()}
        inputs = {name: np.asarray(each)[None].copy() for name, each in given.items() if name in taken}
        expected = session.run(None, inputs)
        history = inputs["history"][0]
        earlier = np.pad(history[:-30], ((46, 0), (0, 0)), constant_values=np.nan)
        inputs = {"history": 0, **({"earlier": earlier} if panel else {}), **inputs}
        inputs |= {"history": history[-30:], "clock": inputs["clock"][0, -30:]}
        arrays = [
            *(each.astype(float, order="C") for each in inputs.values()),
            *(found := [0 * each for each in expected]),
        ]
        ctypes.CDLL(tmp_path / "model.so").model_forecast(
            *(ctypes.c_void_p(each.ctypes.data) for each in arrays)
        )
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4)


def test_what_cannot_be_streamed_says_why():
    stored = ROOT / "tests/runs/format-2"
    with pytest.raises(bt.InputError, match="--no-bidirectional"):
        bt.load(stored / "sequences/run").stream()
    with pytest.raises(
        bt.InputError, match=r"transitions is none.* test .* is [\d.]+ against [\d.]+\. Give --model"
    ):
        bt.load(stored / "logs/run").stream(model="transitions")
    with pytest.raises(bt.InputError, match="Only a run of sequences or of a log"):
        bt.load(stored / "trees/run").stream()
