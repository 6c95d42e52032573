"""MIDI files become piano rolls, and a roll becomes a MIDI file. symusic reads and writes the format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.settings.events import note_value
from backthrough.tasks.events.corpus import Corpus, Metre, flags
from backthrough.tasks.events.midi_files import MidiFile, midi_files
from backthrough.tasks.events.midi_repairs import paired_notes, without_wrapper
from backthrough.tasks.shared.arrays import Codes, Indices
from backthrough.tasks.shared.ragged import Ragged
from backthrough.tasks.shared.splits import PART_NAMES
from backthrough.wording import counted, listed, quoted

PITCHES = [str(pitch) for pitch in range(128)]
USUAL = Metre("1/16", 120.0)
MOST_FRAMES_A_FILE = 200_000
MOST_FRAMES = 10_000_000
MOST_SOUNDING = 50_000_000  # This counts each note once for every frame that it lasts.

_TEMPOS = 4, 1000  # MIDI cannot store a slower one.
_VELOCITY = 80
_END = "end"  # This marker keeps the closing rest of a roll that we wrote.


class _Unreadable(Exception):
    """The message ends a sentence that begins with the file's name."""


@dataclass(frozen=True)
class _Piece:
    name: str
    first: Indices  # Each note sounds from this frame on,
    lasts: Indices  # for this many frames.
    pitch: Indices
    frames: int
    tempo: float
    moved: int  # These notes began over a quarter of a frame from the grid.
    drums: int
    unended: int  # These notes had no end, though their pitch came again.


def read_midi(path: Path, step: str, notes: list[str]) -> Corpus:
    """Read a file, or those in a folder or a zip, with frames of the note value `step`."""
    with midi_files(path.expanduser()) as files:
        pieces = list(_pieces(files, note_value(step), notes))
    layout = Ragged(np.array([piece.frames for piece in pieces], np.intp))
    first = np.concatenate([piece.first + start for piece, start in zip(pieces, layout.starts, strict=True)])
    held = Ragged(np.concatenate([piece.lasts for piece in pieces]))
    pitches = np.concatenate([piece.pitch for piece in pieces]).repeat(held.lengths)
    notes.append(
        f"Read {counted(len(first), 'note')} from {counted(len(pieces), 'MIDI file')}, in frames of {step} "
        "of a whole note."
    )
    if moved := sum(piece.moved for piece in pieces):
        notes.append(
            f"Moved {counted(moved, 'note')} ({moved / len(first):.1%}) by over a quarter of a frame, to fit "
            "that --step."
        )
    if drums := sum(piece.drums for piece in pieces):
        notes.append(f"Left out {counted(drums, 'drum note')}.")
    if unended := sum(piece.unended for piece in pieces):
        notes.append(f"Left out {counted(unended, 'note')} with no end.")
    return Corpus(
        layout.lengths,
        events=PITCHES,
        on=flags(first.repeat(held.lengths) + held.position, pitches, (layout.size, len(PITCHES))),
        is_log=False,
        names=pd.Series([piece.name for piece in pieces]),
        parts=_parts([piece.name for piece in pieces], notes),
        metre=Metre(step, float(np.median([piece.tempo for piece in pieces]))),
    )


def midi_bytes(roll: Codes, pitches: Sequence[int], metre: Metre) -> bytes:
    """Write (frames, pitches) as one track. A pitch that stays on is one note."""
    symusic, step = _library(), note_value(metre.step)
    # A quarter note gets about 480 ticks, so that a frame has a whole number of them.
    ticks = step.denominator * -(-480 // step.denominator)
    frame = int(4 * ticks * step)
    edges = np.diff(roll.T.astype(np.int8), prepend=0, append=0)
    (column, first), (_, end) = np.nonzero(edges > 0), np.nonzero(edges < 0)
    if len(roll) * frame >= 2**28:
        raise InputError(f"{counted(len(roll), 'frame')} of {metre.step} are too long for a MIDI file.")
    score, track = symusic.Score(ticks), symusic.Track()
    order, pitch = np.argsort(first, kind="stable"), np.array(pitches, np.intp)[column]
    fields = first * frame, (end - first) * frame, pitch, np.full(len(first), _VELOCITY)
    track.notes = symusic.Note.from_numpy(*(field[order] for field in fields))
    score.tracks.append(track)
    score.tempos.append(symusic.Tempo(0, qpm=float(np.clip(metre.tempo, *_TEMPOS))))
    score.markers.append(symusic.TextMeta(len(roll) * frame, _END))
    return bytes(score.dumps_midi())


def pitches_of(events: Sequence[str], purpose: str) -> list[int]:
    """Take events for MIDI pitches, or refuse."""
    if others := [event for event in events if event not in PITCHES]:
        raise InputError(
            f"{purpose} needs events that are pitches from 0 to 127, unlike {quoted(others[0])}."
        )
    return [int(event) for event in events]


def _library() -> Any:
    try:
        import symusic
    except ImportError:
        raise InputError(f"MIDI needs symusic. Run: {how_to_install('midi')}") from None
    return symusic


def _pieces(files: list[MidiFile], step: Fraction, notes: list[str]) -> Iterator[_Piece]:
    """Most collections hold a few broken files, so up to a tenth of them are left out."""
    faults, frames, sounding = [], 0, 0
    for file in files:
        try:
            piece = _piece(file.name, file.read(), step)
        except _Unreadable as fault:
            faults.append(f"{quoted(file.name, 120)} {fault}")
            if len(faults) > len(files) / 10:
                opening = "Over a tenth of the MIDI files cannot be used: " if len(files) > 1 else ""
                raise InputError(f"{opening}{listed(faults, 3)}.") from None
            continue
        frames, sounding = frames + piece.frames, sounding + int(piece.lasts.sum())
        if frames > MOST_FRAMES or sounding > MOST_SOUNDING:
            raise InputError(
                f"With {quoted(file.name, 120)} the music passes the limit of {MOST_FRAMES:,} frames, or of "
                f"{MOST_SOUNDING:,} notes in them all. Give fewer files or a longer --step."
            )
        yield piece
    if faults:
        notes.append(f"Left out {counted(len(faults), 'file')}: {listed(faults)}.")


def _piece(name: str, content: bytes, step: Fraction) -> _Piece:
    content = without_wrapper(content)
    score = _score(content)
    tracks, unended = paired_notes(content, score, _score)
    begins, lasts, pitch = (
        np.concatenate([np.empty(0, np.intp), *(track[field] for track in tracks)])
        for field in ("time", "duration", "pitch")
    )
    ours = len(score.markers) == 1 >= len(score.tracks) and all(
        (each["velocity"] == _VELOCITY).all() for each in tracks
    )
    marked = score.markers[0].time if ours and score.markers[0].text == _END else 0
    if not len(begins) and (score.note_num() or not marked):  # A silent roll has only its end.
        raise _Unreadable("has no notes other than drums")
    frame = float(4 * step * score.ticks_per_quarter)
    first, end = (np.floor(ticks / frame + 0.5).astype(np.intp) for ticks in (begins, begins + lasts))
    end = np.maximum(end, first + 1)
    frames = max(int(end.max(initial=1)), round(marked / frame))
    # The library's count of ticks wraps round at 2³¹.
    if frames > MOST_FRAMES_A_FILE or (begins < 0).any() or (lasts < 0).any():
        raise _Unreadable(f"is longer than the limit of {MOST_FRAMES_A_FILE:,} frames")
    opening = score.tempos[0].mspq if len(score.tempos) else 0
    return _Piece(
        name,
        first,
        end - first,
        pitch,
        frames,
        tempo=60e6 / opening if opening > 0 else USUAL.tempo,
        moved=int(np.count_nonzero(np.abs(begins / frame - first) > 0.25)),
        drums=sum(len(track.notes) for track in score.tracks if track.is_drum),
        unended=unended,
    )


def _score(content: bytes) -> Any:
    """Parse a file, and refuse those that the library would misread in silence."""
    if not content.startswith(b"MThd"):
        raise _Unreadable("is not MIDI")
    kind, tracks, division = (int.from_bytes(content[at : at + 2], signed=True) for at in (8, 10, 12))
    if len(content) < 14 or content.count(b"MTrk") < tracks:
        raise _Unreadable("is cut off")
    if kind == 2 and tracks > 1:
        raise _Unreadable("is of type 2, whose tracks do not play together")
    if division <= 0:
        raise _Unreadable("does not count its time in beats")
    read = _library().Score.from_midi
    try:
        return read(content)
    except (RuntimeError, ValueError) as error:
        raise _Unreadable(f"is cut off or damaged ({quoted(error, 100)})") from None


def _parts(names: list[str], notes: list[str]) -> pd.Series | None:
    """Take the split from folders called train, valid and test, if every file lies in one."""

    def part(name: str) -> str | None:
        folders = PurePosixPath(name.casefold()).parent.parts
        return next((PART_NAMES[folder] for folder in folders if folder in PART_NAMES), None)

    parts = pd.Series([part(name) for name in names])
    if parts.notna().all():
        return parts
    if parts.notna().any():
        stray = quoted(names[int(parts.isna().argmax())], 120)
        notes.append(f"The folders do not set the split, as {stray} is in none called train, valid or test.")
    return None
