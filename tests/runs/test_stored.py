"""Run folders of each task in each format. Every later version must open them, so never make a released one again.

`PYTHONPATH=tests python tests/runs/test_stored.py` stores the folder of any task that has none in the present
format, along with new data and the predictions for it.
"""

import html
import json
import shutil
from pathlib import Path

import onnxruntime
import pandas as pd
import pytest
from samples import KINDS, compare_sample, sample

import backthrough as bt
from backthrough.cli import main
from backthrough.runs.files import FORMAT

HERE = Path(__file__).parent
STORED = [f"{folder.parent.name}/{folder.name}" for folder in sorted(HERE.glob("format-*/*"))]


def predictions(folder):
    """What every model of a stored run says of the data beside it."""
    run, (data,) = bt.load(folder / "run"), folder.glob("new.*")
    return pd.concat(run.predict(data, model=name).assign(by=name) for name in run.results["models"])


def test_every_task_has_a_folder_in_the_present_format():
    assert {f"format-{FORMAT}/{task}" for task in KINDS} <= set(STORED)


@pytest.mark.parametrize("name", STORED)
def test_every_model_predicts_as_it_did(name, tmp_path):
    predictions(HERE / name).to_csv(tmp_path / "now.csv", index=False)
    now, then = pd.read_csv(tmp_path / "now.csv"), pd.read_csv(HERE / name / "predictions.csv")
    pd.testing.assert_frame_equal(now[then.columns], then, check_dtype=False, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", STORED)
def test_the_report_is_drawn_again(name, tmp_path, capsys):
    folder = shutil.copytree(HERE / name / "run", tmp_path / "run")
    assert main(["report", str(folder)]) == 0
    headline = json.loads((folder / "figures" / "index.json").read_text("utf-8"))["verdict"][0]
    assert headline in capsys.readouterr().out and headline in html.unescape(
        (folder / "report.html").read_text("utf-8")
    )


@pytest.mark.parametrize("model", ["gru", "ridge", "seasonal", "persistence"])
def test_a_series_run_in_format_1_exports_and_cannot_be_updated(model, tmp_path):
    run, new = bt.load(HERE / "format-1/series/run"), pd.read_csv(HERE / "format-1/series/new.csv")
    path = run.export(tmp_path / "model.onnx", model=model)
    session = onnxruntime.InferenceSession(path)
    inputs = {"history": new[["level", "rain"]].to_numpy()[None, -6:]}
    inputs["clock"] = pd.to_datetime(new["time"]).to_numpy("M8[s]").astype("int64")[None, -6:]
    then = pd.read_csv(HERE / "format-1/series/predictions.csv").query("by == @model")
    for column, values in zip(["level", "level low", "level high"], session.run(None, inputs), strict=True):
        assert values.ravel() == pytest.approx(then[column].to_numpy(), rel=1e-5)
    with pytest.raises(bt.InputError, match="Compare again"):
        run.update(new, out=tmp_path / "new")


@pytest.mark.parametrize("task", ["series", "sequences", "logs"])
def test_the_default_export_is_the_model_that_predicts_and_a_blend_exports(task, tmp_path):
    folder = HERE / f"format-{FORMAT}" / task
    run = bt.load(folder / "run")
    for given, name in (None, run.best), ("blend", "blend"):
        about = onnxruntime.InferenceSession(run.export(tmp_path / "a.onnx", model=given)).get_modelmeta()
        assert json.loads(about.custom_metadata_map["model"]) == name
    assert run.predict(folder / "new.csv").attrs["notes"][-1].startswith(f"Predicted with {run.best},")


def store(task):
    folder, new = HERE / f"format-{FORMAT}" / task, sample(task, size=8, seed=1)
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
        if f"format-{FORMAT}/{task}" not in STORED:
            store(task)
