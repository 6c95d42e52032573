import json

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import backthrough as bt
from backthrough.settings import PredictOptions
from backthrough.tasks import SavedModel
from backthrough.tasks.series.naive import Anchor
from backthrough.tasks.shared import graph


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
    fold = task_of(
        sites,
        target=["y", "level", "rain"],
        id="site",
        known="x",
        lead="2h,5h",
        layers=2,
        quantiles="0.2,0.7",
    ).fold(0)
    assert set(fold.preparation.scaling.anchors.ravel()) == set(Anchor)
    return fold


@pytest.mark.parametrize(
    ("name", "operator", "count"),
    [
        *[(cell, cell.upper(), 2) for cell in ("rnn", "lstm", "gru")],
        ("peephole", "LSTM", 2),
        ("gru-cho", "GRU", 2),
        ("mamba", "Scan", 2),
        ("blend", "TreeEnsembleRegressor", 1),
    ],
)
def test_onnx_runtime_reproduces_predict_from_the_raw_table(
    sites, fold, saved, tmp_path, name, operator, count
):
    if name == "blend":
        members = tuple(saved(fold, each) for each in ("gru", "boosted", "ridge", "seasonal", "persistence"))
        fitted = members[0].fitted | {"shares": np.array([0.3, 0.25, 0.2, 0.15, 0.1])}
        model = SavedModel(name="blend", kind="blend", fitted=fitted, members=members)
    else:
        model = saved(fold, name)
    path = tmp_path / "model.onnx"
    path.write_bytes(fold.preparation.export(model)[0])
    assert [node.op_type for node in onnx.load(path).graph.node].count(operator) == count

    session = onnxruntime.InferenceSession(path)
    meta = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    south = sites[sites["site"] == "south"]
    past, future = south[:300][-meta["reach"] :], south.iloc[[299 + lead for lead in meta["leads"]]]
    inputs = {
        "history": past[meta["columns"]].to_numpy()[None],
        "clock": past["time"].to_numpy("M8[s]").astype(np.int64)[None],
        "known": future[meta["known"]].to_numpy()[None],
        "series": np.array([meta["series"].index("south")]),
    }
    replay = fold.preparation.predict(sites, model, PredictOptions(replay=True))
    ours = replay[(replay["site"] == "south") & (replay["origin"] == past["time"].iloc[-1])]
    *ends, levels = session.run(None, inputs)
    assert meta["quantiles"] == [0.2, 0.7]
    outputs = [*ends, levels[..., 0], levels[..., 1]]
    for suffix, theirs in zip(["", " low", " high", " q0.2", " q0.7"], outputs, strict=True):
        wanted = ours[[target + suffix for target in meta["targets"]]]
        np.testing.assert_allclose(theirs[0], wanted, rtol=0, atol=1e-4)


def test_a_wrong_graph_is_caught_and_not_written(fold, saved, finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(graph.Graph, "Relu", lambda self, x: x, raising=False)
    with pytest.raises(bt.InputError, match="Nothing was written"):
        fold.preparation.export(saved(fold, "gru"))
    monkeypatch.setattr(graph.Graph, "Log", lambda self, x: self.Neg(x), raising=False)
    with pytest.raises(bt.InputError, match="Nothing was written"):
        bt.load(finished_run).export(tmp_path / "model.onnx", model="gru")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("season", [1, 12])
def test_a_model_that_reads_beyond_its_window_gets_the_whole_series(task_of, saved, season):
    t, noise = np.arange(150), np.random.default_rng(0).normal(0, 0.01, (2, 150))
    y, z = 3 + t / 40 + 0.3 * np.sin(t * np.pi / 6) + noise
    frame = pd.DataFrame({"y": np.exp(y), "z": z - 4})
    fold = task_of(frame, target=["y", "z"], lookback=6, lead="1,5,14", season=season).fold(0)
    members = saved(fold, "ets"), saved(fold, "seasonal")
    blend = SavedModel(
        name="blend",
        kind="blend",
        fitted=members[0].fitted | {"shares": np.array([0.7, 0.3])},
        members=members,
    )
    session = onnxruntime.InferenceSession(fold.preparation.export(blend)[0])
    assert session.get_modelmeta().custom_metadata_map["whole_series"] == "true"
    gaps, zeros = frame.copy(), frame.copy()
    gaps.loc[[3, 15, 70], "y"], gaps.loc[[1, 90], "z"], zeros.loc[:30, "y"] = np.nan, np.nan, 0
    for data in (frame, gaps, zeros, zeros[:28], zeros[::-1], frame[:24], frame[:23], frame[:7]):
        ours = fold.preparation.predict(data, blend, PredictOptions())
        (theirs,) = session.run(["forecast"], {"history": data.to_numpy()[None]})
        np.testing.assert_allclose(theirs[0], ours[["y", "z"]], rtol=1e-9)
        warned = any("Give earlier rows" in note for note in ours.attrs["notes"])
        assert warned == (len(data) < max(4 * season, 20))
