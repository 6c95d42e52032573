"""The product reads and writes with symusic, so these tests make and open files with mido."""

import io
import zipfile
from fractions import Fraction
from pathlib import Path

import mido
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import backthrough as bt
from backthrough.cli import main
from backthrough.settings.events import EventsSettings
from backthrough.tasks.events import midi, midi_files
from backthrough.tasks.events.corpus import Metre
from backthrough.tasks.events.midi import midi_bytes, read_midi
from backthrough.tasks.events.reading import read_training

CASES = Path(__file__).with_name("cases")
QUICK = {"cells": "gru", "seeds": 1, "hidden": 8, "epochs": 2, "step": "1/4"}


def tune(*tracks, ticks=96, kind=1, tempo=400_000):
    """Each track lists (pitch, start, end, channel) in beats, and ends a note by a velocity of 0."""
    file = mido.MidiFile(type=kind, ticks_per_beat=ticks)
    for notes in tracks:
        changes = sorted(
            (round(at * ticks), loudness, pitch, channel)
            for pitch, start, end, channel in notes
            for at, loudness in ((start, 64), (end, 0))
        )
        track, now = file.add_track(), 0
        track.append(mido.MetaMessage("set_tempo", tempo=tempo))
        for at, loudness, pitch, channel in changes:
            track.append(
                mido.Message("note_on", note=pitch, velocity=loudness, channel=channel, time=at - now)
            )
            now = at
    file.save(file=(content := io.BytesIO()))
    return content.getvalue()


def scale(start=0):
    return tune([(60 + (start + beat) % 4, beat, beat + 1, 0) for beat in range(12)])


def frames(corpus):
    return [np.flatnonzero(row).tolist() for row in corpus.on.toarray()]


def frames_by_mido(content, step):
    file, sounding, now, found = mido.MidiFile(file=io.BytesIO(content)), set(), 0, []
    for message in mido.merge_tracks(file.tracks):
        now += message.time
        found += [sorted(sounding)] * (now // (4 * step * file.ticks_per_beat) - len(found))
        if message.type in ("note_on", "note_off"):
            (sounding.add if message.type == "note_on" and message.velocity else sounding.remove)(
                message.note
            )
    return found


def folder_of(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_bytes(content)
    return path


def zip_of(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path / "tunes.zip", "w", method) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return path / "tunes.zip"


@pytest.mark.parametrize("ticks", [96, 1000])
def test_notes_go_to_the_nearest_frames_without_the_drums(tmp_path, ticks):
    melody = [(72, 0.5, 1.45, 0), (74, 1.55, 1.6, 0), (76, 2.7, 3.5, 0)]
    content = tune(melody, [(48, 0, 1, 1), (36, 0, 1, 9)], ticks=ticks)
    corpus = read_midi(folder_of(tmp_path, {"a.mid": content}) / "a.mid", "1/8", notes := [])
    assert frames(corpus) == [[48], [48, 72], [72], [74], [], [76], [76]] and corpus.metre == Metre(
        "1/8", 150
    )
    assert "Moved 1 note (25.0%)" in notes[1] and notes[2] == "Left out 1 drum note."


@settings(max_examples=25)
@given(
    roll=arrays(bool, st.tuples(st.integers(1, 12), st.just(3))),
    step=st.sampled_from(["1/4", "1/16", "1/12", "3/8", "1/7"]),
)
def test_a_roll_written_and_read_again_is_the_same_roll(tmp_path_factory, roll, step):
    pitches, path = np.array([0, 60, 127]), tmp_path_factory.getbasetemp() / "roll.mid"
    path.write_bytes(midi_bytes(roll, pitches, Metre(step, 100)))
    expected, corpus = [pitches[frame].tolist() for frame in roll], read_midi(path, step, [])
    assert frames(corpus) == expected == frames_by_mido(path.read_bytes(), Fraction(step))
    assert corpus.metre == Metre(step, 100)


@pytest.mark.parametrize("pack", [folder_of, zip_of])
def test_a_collection_gives_its_split_and_loses_only_its_broken_file(tmp_path, pack):
    files = {f"Tunes/{'Train' if at < 10 else 'dev'}/{at:02}.MID": scale(at) for at in range(12)}
    clutter = {"Tunes/Train/cut.midi": scale()[:-9], "readme.txt": b"", "__MACOSX/Tunes/._00.MID": b"\0"}
    corpus = read_midi(pack(tmp_path, files | clutter), "1/4", notes := [])
    assert (
        corpus.names.tolist() == list(files) and corpus.parts.tolist() == ["train"] * 10 + ["validation"] * 2
    )
    assert frames(corpus) == [[60 + (start + beat) % 4] for start in range(12) for beat in range(12)]
    assert notes[0].startswith("Left out 1 file: 'Tunes/Train/cut.midi' is cut off")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>", "is not MIDI"),
        (scale()[:-9], "is cut off or damaged"),
        (scale()[:11] + b"\x02" + scale()[12:], "is cut off"),
        (scale()[:12] + b"\xe7\x28" + scale()[14:], "does not count its time in beats"),
        (tune([(60, 0, 1, 0)], [(60, 0, 1, 0)], kind=2), "is of type 2"),
        (tune([(36, 0, 1, 9)]), "has no notes other than drums"),
        (tune([(60, 0, 10**6, 0)]), "is longer than the limit of 200,000 frames"),
        (tune([(60, beat * 8000, beat * 8000 + 1, 0) for beat in range(12)], ticks=30_000), "is longer than"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_used_is_named(tmp_path, content, message):
    with pytest.raises(bt.InputError, match=f"'a.mid' {message}"):
        read_midi(folder_of(tmp_path, {"a.mid": content}), "1/4", [])


@pytest.mark.parametrize("pack", [folder_of, zip_of])
@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MOST_FILES", 2, "has 3 MIDI files"),
        ("MOST_BYTES_A_FILE", 50, "'0.mid' takes"),
        ("MOST_BYTES", 200, "The MIDI in"),
    ],
)
def test_a_collection_past_a_limit_is_refused_unread(tmp_path, monkeypatch, pack, limit, value, message):
    monkeypatch.setattr(midi_files, limit, value)
    monkeypatch.setattr(midi, "_piece", lambda *_: pytest.fail("a file was parsed"))
    with pytest.raises(bt.InputError, match=message):
        read_midi(pack(tmp_path, {f"{at}.mid": scale() for at in range(3)}), "1/4", [])


@pytest.mark.parametrize("name", ["hanging_note", "late_marker", "riff_midi"])
def test_the_stored_tunes_have_one_note_a_beat(name):
    corpus = read_midi(CASES / f"{name}.zip", "1/4", notes := [])
    assert corpus.lengths.tolist() == [16] * 20 and 0.2 < corpus.on[:, [60]].mean() < 0.3
    assert max(map(len, frames(corpus))) == 1 and ("20 notes with no end" in notes[-1]) == (
        name == "hanging_note"
    )


def test_notes_without_an_end_leave_the_others_as_they_are(tmp_path):
    file = mido.MidiFile(ticks_per_beat=1)
    # Pitch 60 is twice struck and not let go, and two true notes of pitch 64 overlap.
    changes = {
        2: [(1, 0), (1, 1), (0, 2), (1, 4), (1, 5), (0, 7), (1, 8), (0, 9)],
        3: [(1, 0), (1, 1), (0, 2), (0, 3)],
    }
    for (channel, each), pitch in zip(changes.items(), (60, 64), strict=True):
        track, now = file.add_track(), 0
        for on, at in each:
            track.append(mido.Message("note_on", note=pitch, channel=channel, velocity=on, time=at - now))
            now = at
    file.save(tmp_path / "a.mid")
    content = (tmp_path / "a.mid").read_bytes()
    chunks = b"RMIDINFO\x01\0\0\0x\0data" + len(content).to_bytes(4, "little") + content
    (tmp_path / "a.rmi").write_bytes(b"RIFF" + len(chunks).to_bytes(4, "little") + chunks)
    for name in ("a.mid", "a.rmi"):
        assert frames(read_midi(tmp_path / name, "1/4", [])) == [
            [64],
            [60, 64],
            [64],
            [],
            [],
            [60],
            [60],
            [],
            [60],
        ]


def test_small_files_that_would_fill_the_memory_are_refused(tmp_path):
    drone = tune([(pitch, 0, 190_000, 0) for pitch in range(128)])
    with pytest.raises(bt.InputError, match=r"With '2\.mid' the music passes the limit"):
        read_midi(zip_of(tmp_path, {f"{at}.mid": drone for at in range(9)}), "1/4", [])
    with pytest.raises(bt.InputError, match="unusual method"):
        read_midi(zip_of(tmp_path, {"a.mid": scale()}, zipfile.ZIP_BZIP2), "1/4", [])


@settings(max_examples=150)
@given(
    packed=st.booleans(),
    changes=st.lists(
        st.tuples(st.integers(0, 400), st.sampled_from([0, 0x7F, 0x80, 0xF0, 0xFF]) | st.integers(0, 255)),
        max_size=4,
    ),
    cut=st.none() | st.integers(0, 200),
)
def test_any_bytes_give_a_roll_or_a_refusal_that_names_the_file(tmp_path_factory, packed, changes, cut):
    folder = tmp_path_factory.getbasetemp()
    path = (
        zip_of(folder, {"tunes.mid": scale()})
        if packed
        else folder_of(folder, {"tunes.mid": scale()}) / "tunes.mid"
    )
    content = bytearray(path.read_bytes())
    for at, byte in changes:
        content[at % len(content)] = byte
    path.write_bytes(content[:cut])
    try:
        corpus = read_training(path, EventsSettings(), [])
    except bt.InputError as refusal:
        assert ".mid" in str(refusal) or "tunes.zip" in str(refusal)
    else:
        assert corpus.on.shape == (corpus.size, 128) and 0 < corpus.size <= midi.MOST_FRAMES_A_FILE


@pytest.fixture(scope="module")
def tunes(tmp_path_factory):
    return folder_of(tmp_path_factory.mktemp("tunes"), {f"reels/{at}.mid": scale(at) for at in range(12)})


@pytest.fixture(scope="module")
def run(tunes):
    return bt.compare_events(tunes, out=tunes / "run", **QUICK)


def test_the_command_writes_midi_that_another_library_opens(run, tunes, tmp_path, capsys):
    assert main(["sample", str(run.path), "--steps", "20", "--seed", "3"]) == 0
    path = run.path / "export" / "sample-seed3.mid"
    drawn = (
        run.sample(steps=20, seed=3)
        .groupby("frame")["event"]
        .agg(lambda events: [*map(int, events.dropna())])
    )
    assert frames_by_mido(path.read_bytes(), Fraction(1, 4)) == drawn.tolist()
    assert mido.MidiFile(path).length == pytest.approx(20 * 0.4, abs=0.01) and str(
        path
    ) in capsys.readouterr().err.replace("\n", "")

    run.sample(
        tunes / "reels/1.mid", steps=4, temperature=0, count=2, model="transitions", out=tmp_path / "more.mid"
    )
    for name in ("more-1.mid", "more-2.mid"):
        assert frames_by_mido((tmp_path / name).read_bytes(), Fraction(1, 4)) == [
            [60 + at % 4] for at in range(1, 17)
        ]


def test_predict_names_each_file(run, tunes):
    following = (
        run.predict(tunes / "reels", model="transitions").set_index("piece").filter(like="p(").idxmax(axis=1)
    )
    assert following.to_dict() == {f"{at}.mid": f"p({60 + at % 4})" for at in range(12)}


def test_a_folder_is_the_same_data_until_one_of_its_tunes_changes(run, tunes, capsys):
    run.sample(out=run.path / "export" / "new.mid")
    (tunes / "notes.txt").write_text("reels")
    bt.compare_events(tunes, out=run.path, **QUICK)
    assert "already holds this comparison" in " ".join(capsys.readouterr().err.split())
    moved = (tunes / "reels/9.mid").rename(tunes / "reels/99.mid")
    with pytest.raises(bt.InputError, match="the data has changed"):
        bt.compare_events(tunes, out=run.path, **QUICK)
    moved.rename(tunes / "reels/9.mid")


def test_a_run_on_pitches_from_json_writes_midi_at_a_given_step(tmp_path, request):
    stored = request.config.rootpath / "tests/runs/format-1/events/run"
    bt.load(stored).sample([[[60, 62], [61]]], steps=3, step="1/8", out=tmp_path / "a.mid")
    written = frames_by_mido((tmp_path / "a.mid").read_bytes(), Fraction(1, 8))
    assert written[:2] == [[60, 62], [61]] and len(written) == 5


def test_every_nottingham_tune_reads_and_survives_the_round_trip(data, tmp_path):
    corpus = read_midi(data / "events/nottingham_midi.zip", "1/16", [])
    assert len(corpus.lengths) == 207
    rolls = np.split(corpus.on.toarray(), corpus.starts[1:])
    files = {
        name: midi_bytes(roll, range(128), corpus.metre)
        for name, roll in zip(corpus.names, rolls, strict=True)
    }
    again = read_midi(zip_of(tmp_path, files), "1/16", [])
    assert again.lengths.tolist() == corpus.lengths.tolist() and (again.on != corpus.on).nnz == 0
