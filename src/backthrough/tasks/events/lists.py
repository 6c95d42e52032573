"""A user's JSON, or the same lists in memory, becomes a corpus."""

import json
import numbers
import os
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.tables import read_text
from backthrough.tasks.events.corpus import Corpus, flags
from backthrough.tasks.shared.splits import PART_NAMES
from backthrough.wording import quoted

Piece = list[list[str]]  # These are frames of events. In a case, each frame has one.

UNSPLIT = ""
LAYOUT = (
    'Give a list of cases, each a list of events, as in [["open", "close"], ["open"]]; or a list of pieces, '
    "each a list of frames, each a list of events, as in [[[60, 64], [62]], [[55], []]]; or three such lists "
    'under "train", "valid" and "test".'
)
_LISTS = (list, tuple, np.ndarray, pd.Series)
_FRAMES = (*_LISTS, set, frozenset)


def read_lists(
    data: Any, encoding: str | None = None, is_log: bool | None = None, notes: list[str] | None = None
) -> Corpus:
    """Read cases or pieces. Unless `is_log` says which to expect, the first step does."""
    if isinstance(data, str | os.PathLike):
        data = _parse(read_text(data, encoding, notes), os.fspath(data))
    given = _parts(data)
    if is_log is None:
        steps = (step for each in given.values() for one in each if _is_list(one) for step in one)
        is_log = not isinstance(next(steps, []), _FRAMES)
    parts = {part: (_cases if is_log else _pieces)(sequences, part) for part, sequences in given.items()}
    pieces = [piece for each in parts.values() for piece in each]
    frames = [frame for piece in pieces for frame in piece]
    place: dict[str, int] = {}
    columns = np.array([place.setdefault(event, len(place)) for frame in frames for event in frame], np.intp)
    rows = np.repeat(np.arange(len(frames)), np.array([len(frame) for frame in frames], np.intp))
    names = [
        each.index if isinstance(each, pd.Series) else range(1, len(each) + 1) for each in given.values()
    ]
    return Corpus(
        np.array([len(piece) for piece in pieces], np.intp),
        events=list(place),
        on=flags(rows, columns, (len(frames), len(place))),
        is_log=is_log,
        names=pd.Series([name for each in names for name in each]),
        parts=None if UNSPLIT in parts else pd.Series([part for part in parts for _ in parts[part]]),
    )


def _is_list(value: Any) -> bool:
    return isinstance(value, _LISTS) and getattr(value, "ndim", 1) > 0


def _parts(data: Any) -> dict[str, Any]:
    """Give the list under each of `PARTS` that the data has, or else the one list under `UNSPLIT`."""
    parts = {} if isinstance(data, Mapping) else {UNSPLIT: data}
    for key, sequences in () if parts else data.items():
        part = PART_NAMES.get(str(key).strip().casefold())
        if part is None:
            raise InputError(f"{quoted(key)} is not a part of the split. {LAYOUT}")
        if part in parts:
            raise InputError(f"The data has two {part} parts; the second is {quoted(key)}.")
        parts[part] = sequences
    if not parts:
        raise InputError(f"The data is empty. {LAYOUT}")
    for part, sequences in parts.items():
        if not _is_list(sequences):
            raise InputError(f"{_whole(part)} is not a list of pieces or cases. {LAYOUT}")
        if not len(sequences):
            raise InputError(f"{_whole(part)} has no pieces or cases.")
    return parts


def _whole(part: str) -> str:
    return f"The {part} part" if part else "The data"


def _parse(text: str, name: str) -> Any:
    if not text.strip():
        raise InputError(f"{name} is empty. {LAYOUT}")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(
            f"{name} is not JSON at {where}: {error.msg}. {LAYOUT} A table needs --id and --event."
        ) from error
    except InputError:
        raise
    except (RecursionError, ValueError) as error:
        raise InputError(f"{name} has lists nested too deep, or a number too long. {LAYOUT}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON lets a repeated key replace the first without a word."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"The key {quoted(key)} comes twice.")
        found[key] = value
    return found


def _cases(cases: Any, part: str) -> list[Piece]:
    checked = []
    for number, case in enumerate(cases, 1):
        where = f"{part} case {number}".strip().capitalize()
        if not _is_list(case):
            raise InputError(f"{where} is {quoted(case)}, not a list of events. {LAYOUT}")
        events = [_event(event) for event in case]
        if "" in events:
            at = events.index("")
            raise InputError(
                f"{where}, step {at + 1} is {quoted(list(case)[at])}. In a log, each step is one event: "
                "a whole number or a name."
            )
        checked.append([[event] for event in events])
    return checked


def _pieces(pieces: Any, part: str) -> list[Piece]:
    where = f"{part} piece".strip().capitalize()
    checked = [_piece(piece, f"{where} {number}") for number, piece in enumerate(pieces, 1)]
    if _is_dense(checked):
        raise InputError(
            f"{_whole(part)} has a value for every event in each frame. List only the events that are on: "
            "[0, 0, 1, 1] is [2, 3]."
        )
    return checked


def _piece(frames: Any, where: str) -> Piece:
    if not _is_list(frames):
        raise InputError(f"{where} is {quoted(frames)}, not a list of frames. {LAYOUT}")
    piece = []
    for number, frame in enumerate(frames, 1):
        if not isinstance(frame, _FRAMES):
            raise InputError(f"{where}, frame {number} is {quoted(frame)}, not a list of events. {LAYOUT}")
        events = [str(event) if type(event) is int else _event(event) for event in frame]
        if "" in events:
            raise InputError(
                f"{where}, frame {number} holds {quoted(list(frame)[events.index('')])}. "
                "An event is a whole number or a name, and a frame with none is []."
            )
        piece.append(events)
    return piece


def _event(event: Any) -> str:
    """Give the event's name, or "" if it cannot be one. 60, 60.0 and "60" are the same event."""
    if isinstance(event, str):
        return unicodedata.normalize("NFC", event.strip())
    if isinstance(event, numbers.Real) and not isinstance(event, bool) and event % 1 == 0:
        return str(int(event))  # type: ignore[call-overload]
    return ""


def _is_dense(pieces: list[Piece]) -> bool:
    """A roll of flags or of velocities would otherwise pass for events named "0", "1" and so on."""
    frames = [frame for piece in pieces for frame in piece]
    binary = all(event in ("0", "1") for frame in frames for event in frame)
    mostly_zeros = 2 * sum(frame.count("0") for frame in frames) > sum(map(len, frames))
    return (binary or mostly_zeros) and any(len(frame) > len(set(frame)) for frame in frames)
