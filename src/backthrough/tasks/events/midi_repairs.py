"""Two things that players put up with would defeat the MIDI library: a RIFF wrapper, and a note that never ends."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

Notes = dict[str, np.ndarray]  # These are a track's times, durations, pitches and velocities.

_FAR, _FAR_DELAY = 2**27, b"\xc0\x80\x80\x00"  # in ticks, and as MIDI writes that number
_END_OF_TRACK, _NO_TEXT = b"\xff\x2f\x00", b"\xff\x01\x00"
_MOST_UNENDED = 16  # of one pitch in one track
_MOST_TRACKS = 256  # With more, the added ends could dwarf the file.


def without_wrapper(content: bytes) -> bytes:
    if content[:4] != b"RIFF" or content[8:12] != b"RMID":
        return content
    return next((body for name, body in _chunks(content, 12, "little") if name == b"data"), content)


def paired_notes(content: bytes, score: Any, parse: Callable[[bytes], Any]) -> tuple[list[Notes], int]:
    """Give the notes of each track but the drums, and count those that were left out for having no end.

    The library gives each end to the oldest open note of its pitch. After one without an end, every note would
    then last to the end of the next, and the last be lost. So further ends are added far away, to bring that back.
    """
    tracks = _pitched(score)
    if not 0 <= score.end() < _FAR or content.count(b"MTrk") > _MOST_TRACKS:
        return tracks, 0
    pitches = {pitch for notes in tracks for pitch in np.unique(notes["pitch"]).tolist() if pitch >= 0}
    chunks = []
    for name, body in _chunks(content, 0, "big"):
        if name == b"MTrk" and body.endswith(_END_OF_TRACK):
            # A pitch needs no more ends than the track has bytes of its number, on the channels that it may use.
            channels = [channel for channel in range(16) if 0x90 | channel in body]
            counts = {pitch: min(body.count(pitch), _MOST_UNENDED) for pitch in pitches}
            ends = b"".join(
                bytes([0x80 | on, pitch, 0, 0]) * counts[pitch] for on in channels for pitch in pitches
            )
            body = body[:-3] + _NO_TEXT + _FAR_DELAY + ends + _END_OF_TRACK
        chunks.append(name + len(body).to_bytes(4) + body)
    repaired = [_repaired(notes) for notes in _pitched(parse(b"".join(chunks)))]
    return [notes for notes, _ in repaired], sum(count for _, count in repaired)


def _chunks(content: bytes, at: int, order: Literal["big", "little"]) -> Iterator[tuple[bytes, bytes]]:
    while at + 8 <= len(content):
        size = int.from_bytes(content[at + 4 : at + 8], order)
        yield content[at : at + 4], content[at + 8 : at + 8 + size]
        at += 8 + size + size % 2 * (order == "little")  # RIFF pads a chunk to an even size.


def _pitched(score: Any) -> list[Notes]:
    return [dict(track.notes.numpy()) for track in score.tracks if not track.is_drum]


def _repaired(notes: Notes) -> tuple[Notes, int]:
    """Where a pitch has too few ends, give each to the note that began last before it."""
    time, ends = notes["time"], notes["time"] + notes["duration"]
    kept, duration = np.ones(len(time), bool), notes["duration"].copy()
    for pitch in np.unique(notes["pitch"][ends >= _FAR]):
        own = np.flatnonzero(notes["pitch"] == pitch)
        own = own[np.argsort(time[own], kind="stable")]
        real = np.append(np.sort(ends[own]), _FAR)
        end = real[np.minimum(np.searchsorted(real, time[own], side="right"), len(own))]
        kept[own] = (end < _FAR) & (end <= np.append(time[own][1:], _FAR))
        duration[own] = end - time[own]
    return {field: values[kept] for field, values in (notes | {"duration": duration}).items()}, int(
        (~kept).sum()
    )
