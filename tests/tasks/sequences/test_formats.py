"""Recordings are read as archives, toolkits and people keep them."""

import io
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

import backthrough as bt
from backthrough.settings.sequences import Arrays, SequencesSettings
from backthrough.tasks.sequences import reading, sound
from backthrough.tasks.sequences.tabular import Known

CASES = Path(__file__).with_name("cases")
UCR = np.loadtxt(CASES / "ucr_TRAIN.tsv")
SOUND = {"files": "file", "label": "label"}
NOISY_TONE = 0.3 * np.sin(np.arange(32_000) * 0.3) + np.random.default_rng(0).normal(0, 0.02, 32_000)


def read(data, **options):
    data, options = Arrays.gather(data, options)
    return reading.read(data, SequencesSettings(**options), Known())


def refused(message, data, **options):
    with pytest.raises(bt.InputError, match=message):
        read(data, **options)


def labels(recordings):
    return recordings.about.frame[recordings.settings.label].astype(str).tolist()


def pitches(recordings):
    """Call each sound low or high by its loudest band."""
    loudest = recordings.steps.groupby(recordings.owner).mean().to_numpy().argmax(1)
    return np.where(loudest > loudest.mean(), "high", "low").tolist()


def test_arrays_with_the_channels_first():
    with np.load(CASES / "channels_first.npz") as arrays:
        x, y = arrays["X"], arrays["y"]
    for data in (x, list(x)):
        refused('axes look swapped.*channels="first"', data, label=y)
        np.testing.assert_array_equal(
            read(data, label=y, channels="first").steps, np.concatenate(x.swapaxes(1, 2))
        )
    assert read(x, label=y, channels="last").channels == 60


def test_clips_are_cut_from_their_files(tmp_path):
    found = read(CASES / "clips.zip", **SOUND)
    assert found.lengths.tolist() == [23] * 40 and pitches(found) == labels(found)
    shutil.unpack_archive(CASES / "clips.zip", tmp_path)
    rows = pd.read_csv(path := tmp_path / "clips.csv").sample(frac=1, random_state=0)
    bare, start, end = rows[["file", "label"]], rows["start"], rows["end"]
    for columns, options in (
        ({"Onset (ms)": start * 1000, "duration_ms": 250}, {}),
        ({"start_sample": start * found.settings.rate, "end_sample": end * found.settings.rate}, {}),
        ({"a": start, "b": end}, {"clips": "a,b"}),
    ):
        bare.assign(**columns).to_csv(path, index=False)
        again = read(path, **SOUND, **options)
        assert again.lengths.tolist() == [23] * 40 and pitches(again) == rows["label"].tolist()
    bare.assign(start=start * 1000, end=end * 1000).to_csv(path, index=False)
    refused("lasts 2 s, and has no clip.*--clips none", path, **SOUND)
    assert read(path, **SOUND, clips="none").lengths.min() == 198
    bare.drop_duplicates("file").assign(start=30.0, end=32.0).to_csv(path, index=False)
    assert read(path, **SOUND).lengths.min() == 198  # These were cut from a longer recording already.


def test_sound_in_gsm():
    found = read(CASES / "gsm_sound.zip", **SOUND)
    assert len(found.lengths) == 12 and pitches(found) == labels(found)


def encoded(kind, coding=None):
    soundfile.write(file := io.BytesIO(), NOISY_TONE, 8000, coding, format=kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "coding"),
    [("WAV", coding) for coding in soundfile.available_subtypes("WAV") if not coding.startswith("MPEG")]
    + [(kind, None) for kind in ("RF64", "W64", "AIFF", "AU", "CAF", "FLAC", "OGG", "MP3")]
    + [("OGG", "OPUS")],
)
def test_every_coding_is_read_whole_and_refused_when_cut_off(kind, coding):
    def samples(content):
        sound.header(content, "It")
        return sound.samples_of(content, "It", 8000)

    content = encoded(kind, coding)
    assert np.corrcoef(samples(content)[:32_000], NOISY_TONE)[0, 1] > 0.9
    with pytest.raises(bt.InputError, match=r"It is (cut off|damaged)"):
        samples(content[: len(content) * 6 // 10])


def test_a_folder_for_each_class(tmp_path):
    found = read(CASES / "class_folders")
    assert labels(found) == pitches(found) == ["high"] * 6 + ["low"] * 6
    with zipfile.ZipFile(packed := tmp_path / "sounds.zip", "w") as archive:
        archive.writestr("set/README.txt", "Tones")
        for path in sorted((CASES / "class_folders").glob("*/*")):
            archive.write(
                path, f"set/{'test' if path.stem == '1' else 'train'}/{path.parent.name}/{path.name}"
            )
    split = read(packed)
    assert labels(split) == pitches(split) and split.settings.split_column == "part"
    for place in ("up/ann", "up/bob", "down/ann"):
        (folder := tmp_path / "tables" / place).mkdir(parents=True)
        (folder / "1.csv").write_text("x\n1.5\n0.5\n2.5\n")
    refused("several levels.*'folder 2'.*--label", tmp_path / "tables")
    assert labels(read(tmp_path / "tables", label="folder 1")) == ["down", "up", "up"]


def test_folders_and_names_that_only_look_like_an_archives(tmp_path):
    shutil.copytree(CASES / "class_folders", tmp_path / "set")
    (tmp_path / "set" / "labels.csv").write_text("file,label\nlow/1.wav,dog\n")
    refused("may be no classes.*--label folder", tmp_path / "set")
    assert len(labels(read(tmp_path / "set", label="folder"))) == 12
    (long := tmp_path / "Walks_TRAIN.csv").write_text("walk,x1,x2,kind\n1,0.5,0.25,a\n1,0.75,0.5,a\n")
    refused("with --id", long, label="kind")


@pytest.mark.slow
def test_a_run_on_folders_predicts_for_a_folder(tmp_path):
    quick = {"cells": "gru", "seeds": 1, "epochs": 1, "hidden": 4, "folds": 2, "quiet": True}
    bt.compare_sequences(CASES / "class_folders", **quick, out=tmp_path)
    predicted = bt.load(tmp_path).predict(CASES / "class_folders", model="summary")
    assert predicted["prediction"].tolist() == ["high"] * 6 + ["low"] * 6


def test_a_row_for_each_sequence(tmp_path):
    np.savetxt(old := tmp_path / "Old_TRAIN.txt", UCR, "%15.7e")
    named = pd.DataFrame(UCR[:, 1:]).add_prefix("t").assign(person=7, kind=UCR[:, 0].astype(int))
    for data, options in (
        (CASES / "ucr_TRAIN.tsv", {}),
        (CASES / "ucr_TRAIN.arff", {}),
        (old, {}),
        (named, {"wide": True, "label": "kind"}),
    ):
        found = read(data, **options)
        assert found.lengths.tolist() == [30] * 40 and [*map(float, labels(found))] == UCR[:, 0].tolist()
        again = reading.read(data, found.settings, Known(), labelled=False)
        assert (
            found.steps["channel 1"].tolist()
            == again.steps["channel 1"].tolist()
            == UCR[:, 1:].ravel().tolist()
        )
    np.savetxt(bare := tmp_path / "new.tsv", UCR[:, 1:], "%.2f", "\t")
    assert reading.read(bare, read(old).settings, Known(), labelled=False).lengths.tolist() == [30] * 40


def test_arff_with_several_channels(tmp_path):
    steps = "".join(f"@attribute t{at} numeric\n" for at in range(3))
    head = (
        f"% A remark\n@relation r\n@attribute x relational\n{steps}@end x\n@attribute target numeric\n@data\n"
    )
    (path := tmp_path / "a.arff").write_text(head + "'1,2,3\\n4,5,6',0.5\n'7,8,?\\n9,10,?',1.5\n")
    found = read(path)
    assert found.steps.to_numpy().tolist() == [[1, 4], [2, 5], [3, 6], [7, 9], [8, 10]]
    assert found.about.frame[found.settings.target].tolist() == [0.5, 1.5]
    path.write_text(path.read_text().replace("x relational", "(x relational"))
    refused("must be a plain word", path)


@pytest.mark.parametrize("name", ["ucr_TRAIN.arff", "equal_TRAIN.ts"])
@pytest.mark.parametrize("lost", [1, 30])
def test_an_archives_file_that_is_cut_off_is_refused(tmp_path, name, lost):
    (path := tmp_path / name).write_bytes((CASES / name).read_bytes().rstrip()[:-lost])
    refused(f"{name}.* cut off", path)


@pytest.mark.slow
def test_the_numbers_of_sequences_in_two_files_are_no_group(tmp_path):
    quick = {"cells": "gru", "seeds": 1, "epochs": 1, "hidden": 4, "quiet": True}
    bt.compare_sequences(CASES / "equal_TRAIN.ts", test=CASES / "equal_TEST.ts", **quick, out=tmp_path)
    assert "'sequence'" not in (tmp_path / "report.html").read_text("utf-8").replace("&#39;", "'")


@pytest.mark.parametrize("names", [("offset", "duration"), ("start", "dur"), ("tmin", "tmax")])
def test_clips_under_other_names_also_in_a_new_table(tmp_path, names):
    shutil.unpack_archive(CASES / "clips.zip", tmp_path)
    rows = pd.read_csv(path := tmp_path / "clips.csv")
    rows["end"] -= rows["start"] * (names[1] != "tmax")
    rows.rename(columns=dict(zip(("start", "end"), names, strict=True))).to_csv(path, index=False)
    found = read(path, **SOUND)
    assert found.lengths.tolist() == [23] * 40 and pitches(found) == labels(found)
    new = reading.read(path, SequencesSettings(**SOUND, clips="a,b"), Known(), labelled=False)
    assert new.lengths.tolist() == [23] * 40


def test_a_row_for_each_sequence_has_missing_codes_too():
    frame = pd.DataFrame(UCR[:, 1:]).add_prefix("t").assign(kind=UCR[:, 0])
    frame.iloc[0, 3] = -9999
    values = read(frame, wide=True, label="kind").steps["channel 1"]
    assert np.flatnonzero(values.isna()).tolist() == [3]


@pytest.mark.slow
def test_predict_knows_from_training_which_codes_are_real(tmp_path):
    x = np.random.default_rng(0).uniform(-120, 120, 400)
    frame = pd.DataFrame({"trial": np.repeat(range(40), 10), "x": x, "y": np.repeat(["a", "b"] * 20, 10)})
    run = bt.compare_sequences(
        frame, id="trial", label="y", cells="gru", epochs=1, seeds=1, out=tmp_path / "run"
    )
    new = pd.DataFrame({"trial": 1, "x": [3, -99, 5, -9999, 4]})
    notes = " ".join(run.predict(new).attrs["notes"])
    assert "Took -9999 as" in notes and "Took -99 as" not in notes


def test_arff_with_an_id_an_indented_remark_and_accents(tmp_path):
    names = "".join(f"@attribute {name} numeric\n" for name in ("id", "a", "b"))
    content = f"@relation r\n{names}@attribute c {{grün,rot}}\n@data\n  % a, b\n1,5,6,grün\n2,7,8,rot\n"
    (path := tmp_path / "a.arff").write_text(content, encoding="utf-8")
    found = read(path)
    assert labels(found) == ["grün", "rot"] and found.steps["channel 1"].tolist() == [5, 6, 7, 8]


@pytest.mark.parametrize(("declared", "last"), [("1 2", "2.0"), ("1,2", "2"), ("a b", "1")])
def test_a_ts_file_whose_header_spells_the_classes_otherwise_is_not_cut_off(tmp_path, declared, last):
    (path := tmp_path / "a.ts").write_text(f"@classLabel true {declared}\n@data\n1,2,3:1\n4,5,6:{last}\n")
    assert labels(read(path)) == ["1", last]
