import io
import json
import math
from collections import Counter

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss, top_k_accuracy_score

import backthrough as bt
from backthrough.cli import main
from backthrough.settings.events import EventsSettings
from backthrough.tasks.events import EventsTask
from backthrough.tasks.events.fold import Batch
from backthrough.tasks.events.logs import models

QUICK = {
    "refit": False,
    "cells": "gru",
    "seeds": 1,
    "hidden": 16,
    "embedding": 8,
    "epochs": 8,
    "learning_rate": 0.03,
    "dropout": 0,
}
NAMES = ["call", "close", "escalate", "mail", "reply", "thanks", "wait", "(end)"]


def tickets(count, seed=0):
    """A slow reply is escalated, and only a ticket that began with a call ends in thanks."""
    rng, rows = np.random.default_rng(seed), []
    for ticket, (called, slow) in enumerate(rng.integers(2, size=(count, 2))):
        events = ["call" if called else "mail", "wait", "reply", "escalate" if slow else "wait", "close"]
        minutes = 100 * ticket + np.cumsum([0, 1, 900 if slow else 2, 1, 1, 1])
        rows += [(ticket, *step) for step in zip(events + ["thanks"] * called, minutes, strict=False)]
    frame = pd.DataFrame(rows, columns=["ticket", "activity", "at"])
    return frame.assign(at=pd.Timestamp("2024-03-13") + pd.to_timedelta(frame["at"], unit="min"))


LOG = tickets(140)
TEST = LOG.query("ticket >= 119")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return bt.compare_events(
        LOG, id="ticket", event="activity", top=2, out=tmp_path_factory.mktemp("log"), **QUICK
    )


def fold(cases, **options):
    return EventsTask(cases, EventsSettings(dropout=0, **options)).fold(0)


def test_a_cell_uses_the_time_and_the_distant_past_which_the_table_cannot(run):
    # Only the first of a case's 6.5 steps is a toss of a coin. To a table, the escalation and the thanks are too.
    assert run.scores.nll["gru"] == pytest.approx(math.log(2) / 6.5, abs=0.03)
    assert run.scores.nll["transitions"] > 0.3 and run.best == "gru"
    following = run.predict(TEST.groupby("ticket").head(3), top=1)
    assert following["next_1"].tolist() == TEST.groupby("ticket").nth(3)["activity"].tolist()
    assert following["case"].tolist() == [*map(str, range(119, 140))] and set(following["step"]) == {4}


def test_without_times_it_says_so_and_is_undecided(run):
    following = run.predict([["mail", "wait", "reply"], ["mail", "fax"]])
    assert (
        set(following.loc[0, ["next_1", "next_2"]]) == {"escalate", "wait"} and following.loc[0, "p_2"] > 0.15
    )
    assert "1 step held an event" in following.attrs["notes"][0] and "no times" in following.attrs["notes"][1]
    with pytest.raises(bt.InputError, match="no column 'at'"):
        run.predict(TEST.drop(columns="at"))


@pytest.mark.parametrize("model", ["gru", "blend", "transitions", "frequency"])
def test_the_scores_are_scikit_learns_on_the_replayed_predictions(run, model):
    replayed = run.predict(TEST, model=model, replay=True, top=99)
    happened = replayed["event"].fillna("(end)").map(NAMES.index).to_numpy()
    chances = np.zeros((len(replayed), len(NAMES) + 1))
    for rank in range(1, len(NAMES) + 1):
        chances[np.arange(len(replayed)), replayed[f"next_{rank}"].map(NAMES.index)] = replayed[f"p_{rank}"]
    chances[:, -1] = (1 - chances.sum(1)).clip(0)
    labels, scores = range(len(NAMES) + 1), run.scores.loc[model]
    assert scores["nll"] == pytest.approx(
        log_loss(happened, chances / chances.sum(1)[:, None], labels=labels), 1e-4
    )
    assert replayed["p_end"].to_numpy() == pytest.approx(chances[:, -2])
    assert replayed["nll"].dropna().to_numpy() == pytest.approx(
        -np.log(chances[np.arange(len(happened)), happened])[happened < 7], abs=1e-5
    )
    if model != "frequency":  # Its likeliest events are tied.
        assert scores["accuracy"] == pytest.approx(accuracy_score(happened, chances.argmax(1)))
        assert scores["top_accuracy"] == pytest.approx(
            top_k_accuracy_score(happened, chances, k=2, labels=labels)
        )


def test_a_step_is_predicted_without_its_own_event_or_time(run):
    case = TEST.head(3)
    other = case.assign(
        activity=[*case["activity"][:2], "close"], at=case["at"] + pd.to_timedelta([0, 0, 9], "D")
    )
    first, second = (run.predict(each, replay=True).drop(columns=["event", "nll"]) for each in (case, other))
    pd.testing.assert_frame_equal(first.head(3), second.head(3))
    assert not first.tail(1).equals(second.tail(1))


def test_the_test_cases_change_nothing_that_is_learned(run, tmp_path):
    late = LOG["ticket"] >= 119
    changed = LOG.assign(
        activity=LOG["activity"].mask(late, "new"), at=LOG["at"] + pd.to_timedelta(LOG.index * late, "D")
    )
    other = bt.compare_events(changed, id="ticket", event="activity", top=2, out=tmp_path, **QUICK)
    for model in run.results["models"]:
        pd.testing.assert_frame_equal(other.predict(TEST, model=model), run.predict(TEST, model=model))
    assert other.scores.accuracy["gru"] <= 21 / (21 + late.sum())  # A new event can never be named.


def test_transitions_follows_its_formula():
    rng = np.random.default_rng(0)
    cases = [[*"abcbab"[rng.integers(2) :], *rng.choice([*"abc"], 2)] for _ in range(30)]
    test = [[*"abca"], [*"cczb"]]
    outcome = fold({"train": [*cases[:20], ["once"]], "valid": cases[20:], "test": test}).baseline(
        "transitions"
    )

    def windows(cases):
        padded = [("$", "$", *case, "$") for case in cases]
        return [case[at : at + 3] for case in padded for at in range(len(case) - 2)]

    def chance(context, event):
        if not context:
            return (alone[event] or 1.5) / (alone.total() + 1.5)
        after = Counter(window[2] for window in seen if window[2 - len(context) : 2] == context)
        discount, strength = outcome.fitted["smoothing"][len(context) - 1]
        shorter = (strength + discount * len(after)) * chance(context[1:], event)
        return (max(after[event] - discount, 0) + shorter) / (after.total() + strength)

    seen = windows([*cases[:20], ["once"]])
    alone = Counter(window[2] for window in seen)
    expected = [-math.log(chance(window[:2], window[2])) for window in windows(test)]
    assert outcome.fitted["smoothing"].max() < 1e6
    assert outcome.arrays["nll"] == pytest.approx(expected, rel=1e-4)


def test_the_training_loss_is_exact_for_few_events_and_an_unbiased_sum_for_many(monkeypatch):
    cases = (np.random.default_rng(0).zipf(1.3, (60, 10)) % 50).tolist()
    split = fold({"train": cases, "valid": cases[:4], "test": cases[:1]}, embedding=8, keep_copies=True)
    torch.manual_seed(0)
    model = split.new_model("gru", 8).requires_grad_(False)
    (loss,) = split.losses(model, Batch(np.arange(4)))
    assert loss.item() == pytest.approx(split.validation_loss(model.eval()), rel=1e-5)

    outputs, targets = 10 * torch.randn(3, 8), torch.tensor([0, 1, 30])
    exact = model.nll(outputs, targets).exp()
    monkeypatch.setattr(models, "RIVALS", 16)
    model.train()
    sums = torch.stack([model.nll(outputs, targets).exp() for _ in range(1000)])
    assert (sums.std(0) > 0).all() and sums.mean(0).tolist() == pytest.approx(exact.tolist(), rel=0.1)


def test_an_update_touches_few_of_many_embeddings():
    cases = np.random.default_rng(0).integers(20_000, size=(6000, 8)).tolist()
    split = fold(cases, embedding=8)
    model = split.new_model("gru", 8)
    next(split.losses(model, split.batches(np.random.default_rng(0))[0])).backward()
    assert model.embedding.weight.grad.coalesce().indices().numel() < 2000 < 15_000 < split.train.width


@pytest.mark.parametrize(
    ("cases", "message"),
    [
        ([["a"]] * 9, "just one event"),
        (np.arange(600).reshape(-1, 3), "hardly any comes twice"),
        ([["a", "(end)"]] * 9, "kept for the end of a case"),
    ],
)
def test_a_log_that_cannot_be_learned_from_is_refused(cases, message):
    with pytest.raises(bt.InputError, match=message):
        fold(cases)


def test_samples_are_cases_of_the_process_and_follow_their_seed(run):
    drawn = run.sample(count=300, seed=1)
    shares = drawn.groupby("sample")["event"].agg(" ".join).value_counts(normalize=True)
    real = {f"{case} (end)" for case in LOG.groupby("ticket")["activity"].agg(" ".join)}
    assert set(shares.index[:4]) == real and shares.iloc[:4].sum() > 0.9
    assert drawn.equals(run.sample(count=300, seed=1)) and not drawn.equals(run.sample(count=300, seed=2))
    assert run.sample(steps=2)["step"].tolist() == [1, 2]
    with pytest.raises(bt.InputError, match="the limit is 10,000,000"):
        run.sample(steps=100_000, count=101)


def test_events_are_drawn_with_the_predicted_probabilities_at_a_temperature(run):
    expected = run.predict([[]], model="frequency", top=99).iloc[0]
    weights = {expected[f"next_{rank}"]: expected[f"p_{rank}"] ** 2 for rank in range(1, 9)}
    shares = (
        run.sample(model="frequency", steps=1, count=2000, temperature=0.5)["event"].value_counts() / 2000
    )
    assert shares.to_dict() == pytest.approx(
        {name: each / sum(weights.values()) for name, each in weights.items()}, abs=0.03
    )


def test_the_command_continues_the_cases_of_a_file(run, tmp_path, capsys):
    TEST.groupby("ticket").head(3).to_csv(new := tmp_path / "open.csv", index=False)
    assert main(["sample", str(run.path), str(new), "--temperature", "0"]) == 0
    drawn = pd.read_csv(io.StringIO(capsys.readouterr().out))
    assert drawn.query("event != '(end)'")["event"].tolist() == TEST["activity"].tolist()
    assert drawn["drawn"].equals(drawn["step"] > 3)
    for out, message in ((new, "would replace the data"), (tmp_path / "a.mid", "not trained on MIDI")):
        assert main(["sample", str(run.path), str(new), "--out", str(out)]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("model", ["gru", "transitions"])
def test_the_exported_file_gives_what_predict_does(run, model, tmp_path):
    session = onnxruntime.InferenceSession(run.export(tmp_path / "log.onnx", model=model))
    names, begun = (
        json.loads(session.get_modelmeta().custom_metadata_map["events"]),
        TEST.groupby("ticket").head(3),
    )
    given = {
        "events": begun["activity"].map(names.index).to_numpy().reshape(-1, 3),
        "gaps": begun["at"].diff().dt.total_seconds().to_numpy().reshape(-1, 3),
    }
    (chances,) = session.run(None, {each.name: given[each.name] for each in session.get_inputs()})
    expected = run.predict(begun, model=model)
    assert [names[at] for at in chances.argmax(1)] == expected["next_1"].tolist()
    assert chances.max(1) == pytest.approx(expected["p_1"].to_numpy(), abs=1e-5)


@pytest.mark.slow
def test_a_table_of_many_events_exports_small(tmp_path):
    rng = np.random.default_rng(0)
    starts = rng.integers(1500, size=700)
    log = pd.DataFrame(
        {"case": np.arange(2100) // 3, "event": [f"e{at + k}" for at in starts for k in range(3)]}
    )
    run = bt.compare_events(
        log, id="case", event="event", **QUICK | {"cells": "gru", "epochs": 1}, out=tmp_path
    )
    session = onnxruntime.InferenceSession(path := run.export(model="transitions"))
    names, begun = (
        json.loads(session.get_modelmeta().custom_metadata_map["events"]),
        log.groupby("case").head(2),
    )
    assert len(names) > 800 and path.stat().st_size < 200_000
    codes = [names.index(name) if name in names else len(names) - 2 for name in begun["event"]]
    (chances,) = session.run(None, {"events": np.reshape(codes, (-1, 2))})
    expected = run.predict(begun, model="transitions")
    assert chances[:, -1] == pytest.approx(expected["p_end"].to_numpy(), abs=1e-6)
    assert np.delete(chances, -2, 1).max(1) == pytest.approx(expected["p_1"].to_numpy(), abs=1e-5)


@pytest.mark.slow
def test_on_the_helpdesk_log_a_cell_is_as_accurate_as_the_table(data, tmp_path):
    options = {"id": "CaseID", "event": "ActivityID", "cells": "gru", "seeds": 1}
    accuracy = bt.compare_events(data / "events/helpdesk.csv.gz", out=tmp_path, **options).scores["accuracy"]
    assert accuracy["gru"] > accuracy["transitions"] - 0.01 > 0.8
