import itertools
import math

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss

import backthrough as bt
from backthrough.settings.events import EventsSettings
from backthrough.tasks.events import EventsTask, predictor
from backthrough.tasks.events.fold import Batch
from backthrough.tasks.events.frames.fold import MOST_EVENTS

QUICK = {
    "refit": False,
    "cells": "gru",
    "seeds": 1,
    "hidden": 8,
    "epochs": 12,
    "learning_rate": 0.05,
    "dropout": 0,
}


def scales(count, seed):
    """Pieces that climb through four notes from a random one: only the first frame is a surprise."""
    rng = np.random.default_rng(seed)
    starts, lengths = rng.integers(4, size=count), rng.integers(8, 30, size=count)
    return [[[60 + int(a + t) % 4] for t in range(n)] for a, n in zip(starts, lengths, strict=True)]


PARTS = {"train": scales(32, 0), "valid": scales(6, 1), "test": scales(6, 2)}


def fold(parts=PARTS, **options):
    return EventsTask(parts, EventsSettings(dropout=0, **options)).fold(0)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return bt.compare_events(PARTS, out=tmp_path_factory.mktemp("events"), **QUICK)


def test_a_cell_learns_what_the_trivial_baselines_cannot(run):
    assert run.scores.nll["gru"] < 0.4 < run.scores.nll["persistence"] < run.scores.nll["frequency"]
    assert run.scores.nll["transitions"] < 0.2 and "transitions" in run.verdict


def test_predict_gives_the_frame_after_each_piece(run):
    predictions = bt.load(run.path).predict([[[60], [61]], [[62], [63], [60]], [], [[99]]], model="gru")
    assert list(predictions["frame"]) == [3, 4, 1, 2]
    chances = predictions.filter(like="p(")
    assert list(chances.idxmax(axis=1)[:2]) == ["p(62)", "p(61)"]
    assert chances.iloc[2].max() < 0.6
    assert "1 frame held an event" in predictions.attrs["notes"][0]


@pytest.mark.parametrize("model", ["gru", "transitions", "persistence", "frequency"])
def test_the_score_is_the_log_loss_of_the_replayed_predictions(run, model):
    replayed = run.predict({"test": PARTS["test"]}, model=model, replay=True).dropna()
    chances = replayed.filter(regex=r"^p[(_]").to_numpy()
    happened = np.eye(5)[[frame[0] - 60 for piece in PARTS["test"] for frame in piece]]
    expected = 5 * log_loss(happened.ravel(), chances.ravel().astype(float))
    assert run.scores.nll[model] == pytest.approx(expected, rel=1e-4)
    assert replayed["nll"].mean() == pytest.approx(expected, rel=1e-4)


def test_a_frame_is_predicted_from_earlier_frames_alone(run):
    first, second = (
        run.predict([[[60], [61], [note]]], replay=True, model="gru").drop(columns="nll") for note in (62, 60)
    )
    pd.testing.assert_frame_equal(first.head(3), second.head(3))
    assert not first.tail(1).equals(second.tail(1))


def test_the_test_part_changes_no_weight(run, tmp_path):
    other = bt.compare_events(PARTS | {"test": [[[1, 2], [3]]] * 6}, out=tmp_path, **QUICK)
    torch.testing.assert_close(other.network().state_dict(), run.network().state_dict(), rtol=0, atol=0)


def test_the_baselines_by_hand():
    piece = [["a", "a"], ["a"], []]
    split = fold({"train": [piece], "valid": [piece], "test": [[["a"], ["b"]]]})
    other = 0.5 / 4
    # "a" came on after its one absence, and stayed on after one of its two frames.
    first = -math.log(1.5 / 2) - math.log(1 - other)
    second = -math.log(1 - 1.5 / 3) - math.log(other)
    assert split.baseline("persistence").arrays["nll"] == pytest.approx([first, second])
    first = -math.log(2.5 / 4) - math.log(1 - other)
    assert split.baseline("frequency").arrays["nll"][0] == pytest.approx(first)


@pytest.mark.parametrize("truncate", [None, 7])
def test_padding_and_truncation_leave_the_loss_as_it_is(truncate, monkeypatch):
    split = fold(
        {"train": PARTS["valid"], "valid": PARTS["valid"], "test": PARTS["test"]},
        truncate=truncate,
        keep_copies=True,
    )
    model = split.new_model("gru", 8)
    with torch.no_grad():
        losses = [loss.item() for loss in split.losses(model, Batch(np.arange(6)))]
        alone = [
            np.mean([loss.item() for loss in split.losses(model, Batch(np.array([at])))]) for at in range(6)
        ]
        monkeypatch.setattr(predictor, "_INPUTS_AT_ONCE", 100)
        in_stretches = split.validation_loss(model)
    assert len(losses) == math.ceil(split.train.lengths.max() / (truncate or 99))
    expected = np.average(alone, weights=split.train.lengths)
    assert [np.mean(losses), in_stretches] == pytest.approx([expected, expected], rel=1e-5)


def test_batches_hold_every_piece_once_beside_those_of_like_length():
    split = fold()
    batches = [batch.members for batch in split.batches(np.random.default_rng(0))]
    assert sorted(np.concatenate(batches)) == list(range(32))
    padded = sum(len(batch) * split.train.lengths[batch].max() for batch in batches)
    assert padded < 1.3 * split.train.size < 32 * split.train.lengths.max()


def test_a_plain_list_is_split_by_whole_pieces():
    pieces = [[[1]] * length for length in range(21)]
    made = EventsTask(pieces, EventsSettings())
    lengths = [list(rolls.lengths) for rolls in (made.split.train, made.split.validation, made.split.test)]
    assert list(map(len, lengths)) == [14, 3, 3]
    assert sorted(np.concatenate(lengths)) == list(range(1, 21))
    assert made.notes[0] == "Left out 1 piece with no frames."


@pytest.mark.parametrize(
    ("pieces", "message"),
    [
        (scales(2, 0), "2 pieces cannot be split"),
        ({"test": scales(5, 0)}, "no frames to train on"),
        ([[[], []]] * 5, "nothing to predict"),
        ([[list(range(MOST_EVENTS + 1))]] * 5, "the limit is 10,000"),
    ],
)
def test_data_that_cannot_be_learned_from_is_refused(pieces, message):
    with pytest.raises(bt.InputError, match=message):
        EventsTask(pieces, EventsSettings())


def test_note_frequencies_score_as_published_on_the_chorales(data):
    split = fold(data / "events/jsb_chorales.json.gz")
    assert split.baseline("frequency").test["nll"] == pytest.approx(11.06, abs=0.01)


def test_transitions_looks_two_frames_back_and_reads_in_stretches(monkeypatch):
    piece = [["a", "x"], ["b"], ["c"], ["b"]] * 20
    split = fold({"train": [piece] * 3, "valid": [piece], "test": [piece]}, keep_copies=True)
    whole = split.baseline("transitions").arrays["nll"]
    assert whole[2:].max() < 0.05  # After b alone, a and c would be even.
    monkeypatch.setattr(predictor, "_INPUTS_AT_ONCE", 15)
    assert split.baseline("transitions").arrays["nll"] == pytest.approx(whole)


def chords(count, seed):
    """Each frame is one of two chords at random, which takes ln 2 together and four times that note by note."""
    return [
        [[[60, 64], [62, 65]][at] for at in piece]
        for piece in np.random.default_rng(seed).integers(2, size=(count, 12))
    ]


@pytest.fixture(scope="module")
def joint(tmp_path_factory):
    parts = {"train": chords(32, 0), "valid": chords(6, 1), "test": chords(6, 2)}
    return bt.compare_events(parts, joint=True, out=tmp_path_factory.mktemp("joint"), **QUICK)


@pytest.mark.parametrize("model", ["gru", "transitions"])
def test_a_joint_model_learns_chords_and_its_score_is_labelled(joint, model):
    assert "nll" not in joint.scores and "not comparable" in joint.results["findings"][0]
    assert joint.scores.joint_nll[model] == pytest.approx(math.log(2), abs=0.1)
    assert joint.scores.joint_nll["frequency"] == pytest.approx(4 * math.log(2), abs=0.1)
    drawn = joint.sample(steps=100, model=model).groupby("frame")["event"].agg(frozenset)
    shares = drawn.value_counts(normalize=True)
    assert min(shares[frozenset(chord)] for chord in (("60", "64"), ("62", "65"))) > 0.3
    assert shares.iloc[:2].sum() > 0.9


@pytest.mark.parametrize("model", ["gru", "transitions"])
def test_joint_probabilities_sum_to_one_and_give_the_predicted_margins(joint, model):
    on = np.array(list(itertools.product([False, True], repeat=5)))
    pieces = [[[60, 64], np.array([60, 62, 64, 65, 99])[each].tolist()] for each in on]
    second = joint.predict(pieces, replay=True, model=model).query("frame == 2")
    chances = np.exp(-second["nll"].to_numpy())
    assert chances.sum() == pytest.approx(1, abs=1e-4)
    assert second.filter(regex=r"^p[(_]").iloc[0].to_numpy() == pytest.approx(chances @ on, abs=0.08)


def test_transposition_moves_whole_training_pieces_and_stays_within_midi():
    piece = [[1, 5], [3], [], [5]]
    split = fold({"train": [piece] * 200, "valid": [piece], "test": [piece]}, transpose=2, batch_size=200)
    assert split.preparation.events == [*map(str, range(8))]
    (batch,) = split.batches(np.random.default_rng(0))
    assert set(batch.changes) == {-1, 0, 1, 2}
    (previous,), following = split.examples(batch.changes, *split.train.stretch(batch.members, np.arange(4)))
    for frames, shift in zip(following, batch.changes, strict=True):
        assert [(frame.nonzero()[:, 0] - shift).tolist() for frame in frames] == piece
    assert previous[:, 1:].equal(following[:, :-1])


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([[["do"]]] * 5, {"transpose": 2}, "pitches from 0 to 127, unlike 'do'"),
        ([[list(range(300))]] * 5, {"joint": True}, "256 distinct events at most"),
        (PARTS, {"top": 5}, "--top is for a log, and this data was read as frames"),
        (PARTS, {"step": "1/8"}, "--step is for MIDI"),
        (PARTS, {"step": "0.125"}, "--step must be a note value"),
        ([["a", "b"]] * 5, {"joint": True}, "--joint is for frames, and this data was read as a log"),
    ],
)
def test_an_option_that_does_not_suit_the_data_is_refused(data, options, message):
    with pytest.raises(bt.InputError, match=message):
        fold(data, **options)


def test_frames_are_drawn_with_the_predicted_probabilities(run):
    expected = run.predict([[[60]]], model="persistence").filter(like="p(").iloc[0].to_numpy()
    for temperature in (1, 2):
        drawn = run.sample([[[60]]], model="persistence", steps=1, count=2000, temperature=temperature)
        shares = (
            drawn.query("drawn")["event"].value_counts().reindex([*map(str, range(60, 64))], fill_value=0)
            / 2000
        )
        odds = (expected / (1 - expected)) ** (1 / temperature)
        assert shares.to_numpy() == pytest.approx(odds / (1 + odds), abs=0.035)


def test_a_sample_continues_its_beginning_and_keeps_its_rests(run):
    drawn = run.sample([[[99], [], [61], [62]]], steps=4, temperature=0, model="transitions")
    assert drawn["event"].fillna("").tolist() == ["99", "", "61", "62", "63", "60", "61", "62"]
    assert drawn["frame"].tolist() == [*range(1, 9)] and drawn["drawn"].tolist() == [False] * 4 + [True] * 4
