"""Every kind of input gives the same sequences, or a message that names the row."""

import io
import re
import zipfile

import numpy as np
import pandas as pd
import pytest
import soundfile
from samples import sample
from scipy import signal

import backthrough as bt
from backthrough.settings.sequences import Arrays, SequencesSettings
from backthrough.tasks.sequences import SequencesTask
from backthrough.tasks.sequences.reading import read
from backthrough.tasks.sequences.sound import LogMel
from backthrough.tasks.sequences.tabular import Known

LONG = {"id": "trial", "label": "kind"}
SOUND = {"files": "file", "label": "pitch"}


def task(data, **options):
    data, options = Arrays.gather(data, options)
    return SequencesTask(data, SequencesSettings(**options))


def refused(pattern, data, **options):
    with pytest.raises(bt.InputError, match=pattern):
        task(data, **options)


def saved(frame, path, **options):
    frame.to_csv(path, index=False, **options)
    return path


@pytest.fixture
def table():
    return sample("sequences", 60).drop(columns="part")


def pieces(table):
    return [(part[["x", "y"]].to_numpy(), part["kind"].iloc[0]) for _, part in table.groupby("trial")]


def as_ts(table, path, header="@classLabel true fall level rise"):
    lines = [
        ":".join([*(",".join(map(str, c)).replace("nan", "?") for c in x.T), y]) for x, y in pieces(table)
    ]
    path.write_text("\r\n".join(["# A comment", "@problemName Slopes", header, "@data", *lines, ""]))
    return path


def test_every_layout_gives_the_same_sequences(table, tmp_path):
    x, y = zip(*pieces(table), strict=True)
    timed = table.assign(second=table.groupby("trial").cumcount() / 2).sample(frac=1, random_state=0)
    for trial, part in table.groupby("trial"):
        saved(part[["x", "y"]], tmp_path / f"{trial}.csv", sep=";", decimal=",")
    listing = pd.DataFrame({"path": [f".\\{at}.csv" for at in range(len(y))], "kind": y})
    block = np.full((len(x), 12, 2), np.nan)
    for at, each in enumerate(x):
        block[at, : len(each)] = each
    for data, options in [
        (table, LONG),
        (saved(timed, tmp_path / "shuffled.csv"), LONG | {"time": "second"}),
        (saved(listing, tmp_path / "listing.csv"), {"files": "path", "label": "kind"}),
        (as_ts(table, tmp_path / "slopes.ts"), {}),
        (list(x), {"label": y}),
        (block, {"label": np.array(y)}),
    ]:
        dataset = task(data, **options).dataset
        np.testing.assert_array_equal(dataset.steps.values, table[["x", "y"]])
        assert dataset.steps.lengths.tolist() == list(map(len, x))
        assert [dataset.classes[int(code)] for code in dataset.truth] == list(y)


def test_neither_the_target_nor_a_counter_nor_an_attribute_is_an_input(table):
    table = table.assign(row=np.arange(len(table)) ** 2, life=table["x"].cumsum(), weight=table["trial"] % 7)
    found = task(table, id="trial", target="life")
    assert (
        found.dataset.inputs == ["x", "y"] and found.settings.each_step and not found.settings.bidirectional
    )
    assert "counters, which move one way at every step: 'row'" in " ".join(found.notes)
    assert task(table, id="trial", target="life", inputs="x,weight").dataset.inputs == ["x", "weight"]
    refused("another role", table, id="trial", target="life", inputs="x,life")
    refused("steps after it", table, id="trial", target="life", bidirectional=True)


def test_missing_values_and_uneven_times_become_inputs():
    rows = [
        (trial, time, value) for trial in range(8) for time, value in ((0, None), (2, 1), (4, 3), (900, None))
    ]
    table = pd.DataFrame(rows, columns=["trial", "time", "x"]).eval("y = trial % 2")
    steps = task(table, id="trial", target="y", keep_copies=True).fold(0).train.steps
    expected = [[0, 1, 0], [-1, 0, 0], [1, 0, 0], [1, 1, np.log((1 + 896 / 2) / 2)]]
    np.testing.assert_allclose(steps.values[-4:], expected, atol=1e-3)
    assert (
        task(table.query("time < 9"), id="trial", target="y", keep_copies=True)
        .fold(0)
        .train.steps.values.shape[1]
        == 2
    )


def test_a_label_that_changes_in_few_sequences_is_named_by_its_line(table, tmp_path):
    table.loc[10, "kind"] = "rise"
    path = saved(table, tmp_path / "slip.csv")
    refused(r"only 1 of 20 sequences.* from 'level' to 'rise' at slip.csv, line 12\b", path, **LONG)
    assert task(path, **LONG, each_step=True).title().startswith("Each step's kind")


def test_a_label_may_be_written_once_and_a_sequence_without_one_is_left_out(table):
    table["kind"] = table["kind"].mask(table["trial"].duplicated() | (table["trial"] == 4), "NA")
    found = task(table, **LONG)
    assert found.dataset.classes == ["fall", "level", "rise"] and not found.settings.each_step
    assert "4" not in found.dataset.names and "1 sequence with no target, the first being '4'" in " ".join(
        found.notes
    )


def test_a_class_too_rare_for_the_folds_is_named_by_its_line(table, tmp_path):
    table.loc[table["trial"].isin([2, 5]), "kind"] = "rose"
    line = table["trial"].tolist().index(2) + 2
    message = rf"'rose' at rare.csv, line {line} \(in 2 groups\).*--folds 2"
    refused(message, saved(table, tmp_path / "rare.csv"), **LONG)


def test_groups_stay_whole_and_one_that_was_not_named_is_found(table):
    spelled = table["trial"].mod(2).map({0: "p", 1: "P"}) + table["person"].astype(str)
    grouped = task(table.assign(person=spelled), **LONG, group="person")
    people = grouped.division.group.str.lower().to_numpy()
    for index in range(grouped.folds + 1):
        parts = [set(people[part]) for part in grouped.division.split(index)]
        assert sum(map(len, parts)) == len(set.union(*parts)) == 7
    assert task(table, **LONG).settings.group == "person"
    assert (
        task(
            table.assign(person=table["kind"].str.upper()).rename(columns={"person": "code"}), **LONG
        ).division.suspect
        is None
    )


def test_a_test_file_is_read_like_the_first_and_may_share_no_group(table, tmp_path):
    first = saved(table.query("person < 5"), tmp_path / "first.csv")
    test = saved(
        table.query("person >= 4").iloc[:, ::-1].rename(columns=str.upper), tmp_path / "test.csv", sep=";"
    )
    found = task(first, **LONG, test=test, group="none")
    tested = found.dataset.steps.take(found.division.tests[0])
    np.testing.assert_array_equal(tested.values, table.query("person >= 4")[["x", "y"]])
    assert "left 3 sequences out of training" in " ".join(found.notes)
    refused("group '4' in two parts", first, **LONG, test=test, group="person")
    refused("test.csv: There is no column 'y'", first, **LONG, test=saved(table.drop(columns="y"), test))


def test_two_sequences_of_one_name_are_not_shuffled_into_each_other(table):
    table = table.assign(time=table.groupby("trial").cumcount(), trial=table["trial"] % 3)
    refused("is also at row 1, in the same sequence", table, **LONG)
    assert (
        "Joined 17 runs of rows"
        in read(table, SequencesSettings(**LONG, time="none"), Known()).about.notes[-1]
    )
    assert len(task(table, id="person,trial", label="kind").dataset.names) == 20
    refused("looks like the time.*name it with --time", table[::-1], id="person,trial", label="kind")
    assert (
        len(task(table.assign(time=table["time"] // 2), id="person,trial", label="kind").dataset.names) == 20
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (":fall", "", "line 5, cannot be read: it is cut off"),
        (":fall", ",1:fall", "line 5, cannot be read.* differ in length"),
        ("@data\n", "@data\nx", "line 5, cannot be read.*'x"),
        ("@data\n", "", "no line that says @data"),
        ("@problemName", "@timeStamps true\n@problemName", "time stamps"),
    ],
)
def test_a_faulty_ts_file_is_refused(table, tmp_path, old, new, message):
    path = as_ts(table, tmp_path / "slopes.ts")
    path.write_text(path.read_text().replace(old, new, 1))
    refused(message, path)


def test_a_ts_file_may_hold_numbers(table, tmp_path):
    path = as_ts(table.assign(kind=(table["trial"] / 4).astype(str)), tmp_path / "a.ts", "@targetLabel true")
    assert task(path).dataset.truth.tolist() == [trial / 4 for trial in range(20)]


def test_arrays_of_the_wrong_shape_or_past_a_limit_are_refused(table):
    x, y = zip(*pieces(table), strict=True)
    refused("transpose", [each.T for each in x], label=y)
    refused("an entry for each of the 20", list(x), label=y[1:])
    refused("training has 2", list(x), label=y, test=([each[:, :1] for each in x], y))
    refused("the limit is 1,000,000", np.broadcast_to(0.0, (4, 10**6 + 1)), label=[0, 1, 0, 1])
    refused("the limit is 50,000,000", np.broadcast_to(0.0, (1000, 1000, 1000)), label=np.arange(1000) % 2)
    refused("the limit is 100,000", np.ones((2, 10**5 + 1)), label=[0, 1])
    refused("the limit is 200. For a number", np.ones((201, 2)), label=np.arange(201))


def tone(hertz, rate, seconds=0.2):
    return 0.3 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


@pytest.fixture
def sounds(tmp_path):
    rows = [(f"{at}.wav", "high" if at % 2 else "low") for at in range(10)]
    for at, (name, _) in enumerate(rows):
        soundfile.write(tmp_path / name, tone(2000 if at % 2 else 300, 8000, 0.2 + at / 100), 8000)
    return saved(pd.DataFrame(rows, columns=["file", "pitch"]), tmp_path / "index.csv")


def test_log_mel_is_the_power_of_scipys_spectrogram_in_triangles():
    mel, noise = LogMel(8000, 24), np.random.default_rng(0).normal(size=1000)
    density = signal.spectrogram(noise, 8000, "hann", 200, 120, 256, detrend=False)[2].T
    np.testing.assert_allclose(np.exp(mel(noise)), density * 8000 / 256 / 2 @ mel.filters, rtol=1e-6)
    peaks = 2595 * np.log10(1 + np.fft.rfftfreq(2048, 1 / 48000)[LogMel(48000, 8).filters.argmax(0)] / 700)
    assert peaks == pytest.approx(np.arange(1, 9) / 9 * 2595 * np.log10(1 + 24000 / 700), abs=20)


def test_a_sound_gives_the_same_frames_at_any_rate_and_from_an_archive(sounds):
    before = task(sounds, **SOUND).dataset.steps
    with zipfile.ZipFile(sounds.with_name("all.zip"), "w") as archive:
        for path in [sounds, *sounds.parent.glob("*.wav")]:
            archive.write(path, f"set/{path.name}")
    soundfile.write(sounds.with_name("0.wav"), np.stack([tone(300, 44100)] * 2, 1), 44100, "PCM_24")
    found = task(sounds, **SOUND)
    assert found.settings.rate == 8000 and found.dataset.steps.lengths[0] == before.lengths[0] == 18
    loud = before.values > -12
    np.testing.assert_allclose(found.dataset.steps.values[loud], before.values[loud], atol=0.05)
    np.testing.assert_array_equal(
        task(sounds.with_name("all.zip"), **SOUND).dataset.steps.values, before.values
    )


def encoded(samples, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, 8000, subtype, format=kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is missing"),
        (b"", "is empty"),
        (b"<html>Not found</html>", "is damaged"),
        (encoded([]), "holds no sound"),
        (encoded(tone(300, 8000))[:1000], "is cut off"),
        (encoded(tone(300, 8000), "AIFF")[:1000], "is cut off"),
        (encoded(tone(300, 8000, 2), "FLAC")[:-500], "is (cut off|damaged)"),
        (encoded([0, np.nan], subtype="FLOAT"), "is damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_sound_is_named_by_its_line(sounds, content, message):
    path = sounds.with_name("3.wav")
    path.unlink() if content is None else path.write_bytes(content)
    refused(re.escape("'3.wav' (index.csv, line 5) ") + message, sounds, **SOUND)


def test_a_run_on_sound_predicts_for_a_lone_file_and_notices_a_changed_one(sounds, tmp_path):
    options = SOUND | {
        "cells": "gru",
        "seeds": 1,
        "epochs": 1,
        "hidden": 8,
        "folds": 2,
        "out": tmp_path / "run",
    }
    run = bt.compare_sequences(sounds, **options, quiet=True)
    soundfile.write(tmp_path / "new.flac", tone(2000, 22050), 22050)
    assert run.predict(tmp_path / "new.flac", model="summary").iloc[0, :2].tolist() == ["new.flac", "high"]
    assert len(run.predict(tmp_path)) == 11 and run.export().exists()
    soundfile.write(tmp_path / "3.wav", tone(300, 8000), 8000)
    with pytest.raises(bt.InputError, match="a file that the data names has changed"):
        bt.compare_sequences(sounds, **options)


def test_a_faulty_table_of_steps_is_named_by_its_file(table, tmp_path):
    for trial, part in table.groupby("trial"):
        saved(part[["x", "y", "kind"]], tmp_path / f"{trial}.csv")
    listing = saved(pd.DataFrame({"file": [f"{at}.csv" for at in range(20)]}), tmp_path / "listing.csv")
    assert task(listing, files="file", label="kind").dataset.classes == ["fall", "level", "rise"]
    (tmp_path / "7.csv").write_text("Y,X,remark,kind\n1,2,a,rise\n2,3,b,fall\n")
    refused("to 'fall' at 7.csv, line 3", listing, files="file", label="kind")
    (tmp_path / "7.csv").write_text("x,z,kind\n1,2,rise\n2,3,rise\n")
    refused(r"'7.csv' \(listing.csv, line 9\).* no column 'y'", listing, files="file", label="kind")
