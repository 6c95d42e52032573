import json

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
import torch

import backthrough as bt
from backthrough.settings import PredictOptions
from backthrough.tasks import SavedModel
from backthrough.tasks.series import graph
from backthrough.tasks.series.naive import Anchor


@pytest.fixture(autouse=True)
def plain_loop():
    with bt.reference():
        yield


@pytest.fixture(scope="module")
def sites(weather):
    """Two series and three targets that between them take every path through the graph."""
    frames = []
    for seed, (site, level) in enumerate([("north", 0), ("south", 1e7)]):
        frame, rng = weather(400, seed, jagged=True), np.random.default_rng(9 + seed)
        rain = np.maximum(rng.normal(1.5, size=400), 0)
        frames.append(frame.assign(site=site, level=level + rng.normal(size=400).cumsum(), rain=rain))
    return pd.concat(frames, ignore_index=True)


@pytest.fixture(scope="module")
def fold(sites, task_of):
    fold = task_of(sites, target=["y", "level", "rain"], id="site", known="x", lead="2h,5h", layers=2).fold(0)
    assert set(fold.preparation.scaling.anchors.ravel()) == set(Anchor)
    return fold


def untrained(fold, cell):
    torch.manual_seed(0)
    network = fold.new_model(cell, 5).eval()
    return SavedModel(name="cell", kind="cell", fitted=fold.evaluate(network).fitted, network=network)


@pytest.mark.parametrize(
    ("cell", "operator"),
    [
        ("rnn", "RNN"),
        ("lstm", "LSTM"),
        ("peephole", "LSTM"),
        ("gru", "GRU"),
        ("gru-cho", "GRU"),
        ("mamba", "Scan"),
    ],
)
def test_onnx_runtime_reproduces_predict_from_the_raw_table(sites, fold, tmp_path, cell, operator):
    model, path = untrained(fold, cell), tmp_path / "model.onnx"
    path.write_bytes(fold.preparation.export(model)[0])
    assert [node.op_type for node in onnx.load(path).graph.node].count(operator) == 2

    session = onnxruntime.InferenceSession(path)
    meta = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    south = sites[sites["site"] == "south"]
    past, future = south[300 - meta["lookback"] : 300], south.iloc[[299 + lead for lead in meta["leads"]]]
    inputs = {
        "history": past[meta["columns"]].to_numpy()[None],
        "clock": past["time"].to_numpy("M8[s]").astype(np.int64)[None],
        "known": future[meta["known"]].to_numpy()[None],
        "series": np.array([meta["series"].index("south")]),
    }
    replay = fold.preparation.predict(sites, model, PredictOptions(replay=True))
    ours = replay[(replay["site"] == "south") & (replay["origin"] == past["time"].iloc[-1])]
    for suffix, theirs in zip(["", " low", " high"], session.run(None, inputs), strict=True):
        wanted = ours[[target + suffix for target in meta["targets"]]]
        np.testing.assert_allclose(theirs[0], wanted, rtol=0, atol=1e-4)


def test_a_wrong_graph_is_caught_and_not_written(fold, finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(graph.Graph, "Relu", lambda self, x: x, raising=False)
    with pytest.raises(bt.InputError, match="Nothing was written"):
        fold.preparation.export(untrained(fold, "gru"))
    monkeypatch.setattr(graph.Graph, "Asinh", lambda self, x: self.Neg(x), raising=False)
    with pytest.raises(bt.InputError, match="Nothing was written"):
        bt.load(finished_run).export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_baseline_is_refused(fold):
    with pytest.raises(bt.InputError, match="ridge is a baseline"):
        fold.preparation.export(SavedModel(name="ridge", kind="baseline", fitted={}))
