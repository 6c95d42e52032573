"""Run folders that each task's first version wrote. Every later version must open them, so never make them again.

With `tests` on the path, this file stores the folder of any task that has none, along with
new data and the predictions for it.
"""

import json
import shutil
from pathlib import Path

import onnx
import onnxruntime
import pandas as pd
import pytest
from samples import KINDS, compare_sample, sample

import backthrough as bt
from backthrough.cli import main

STORED = Path(__file__).with_name("format-1")


def stored(task):
    return STORED / task if (STORED / task).exists() else STORED.with_name("format-2") / task


def predictions(folder):
    """What every model of a stored run says of the data beside it."""
    run, (data,) = bt.load(folder / "run"), folder.glob("new.*")
    return pd.concat(run.predict(data, model=name).assign(by=name) for name in run.results["models"])


@pytest.mark.parametrize("task", KINDS)
def test_every_model_predicts_as_it_did(task, tmp_path):
    predictions(stored(task)).to_csv(tmp_path / "now.csv", index=False)
    now, then = pd.read_csv(tmp_path / "now.csv"), pd.read_csv(stored(task) / "predictions.csv")
    pd.testing.assert_frame_equal(now[then.columns], then, check_dtype=False, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("task", KINDS)
def test_the_report_is_drawn_again(task, tmp_path, capsys):
    folder = shutil.copytree(stored(task) / "run", tmp_path / "run")
    assert main(["report", str(folder)]) == 0
    headline = json.loads((folder / "figures" / "index.json").read_text("utf-8"))["verdict"][0]
    assert headline in capsys.readouterr().out and headline in (folder / "report.html").read_text("utf-8")


def test_a_series_run_exports_as_it_did_and_cannot_be_updated(tmp_path):
    run, new = bt.load(STORED / "series/run"), pd.read_csv(STORED / "series/new.csv")
    path = run.export(tmp_path / "gru.onnx", model="gru")
    assert onnx.load(path).opset_import[0].version == 17
    session = onnxruntime.InferenceSession(path)
    inputs = {"history": new[["level", "rain"]].to_numpy()[None, -6:]}
    inputs["clock"] = pd.to_datetime(new["time"]).to_numpy("M8[s]").astype("int64")[None, -6:]
    then = pd.read_csv(STORED / "series/predictions.csv").query("by == 'gru'")
    for column, values in zip(["level", "level low", "level high"], session.run(None, inputs), strict=True):
        assert values.ravel() == pytest.approx(then[column].to_numpy(), rel=1e-5)
    with pytest.raises(bt.InputError, match="Compare again"):
        run.update(new, out=tmp_path / "new")


def store(task):
    folder, new = stored(task), sample(task, size=8, seed=1)
    run = compare_sample(task, folder / "run")
    run.report.unlink()
    (run.path / ".lock").unlink(missing_ok=True)
    if isinstance(new, pd.DataFrame):
        new.to_csv(folder / "new.csv", index=False)
    else:
        (folder / "new.json").write_text(json.dumps(new))
    predictions(folder).to_csv(folder / "predictions.csv", index=False, float_format="%.7g")


if __name__ == "__main__":
    for task in KINDS:
        if not stored(task).exists():
            store(task)
