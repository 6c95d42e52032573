"""From a user's JSON, or the same thing in memory, to checked pieces."""

import json
import numbers
import os
import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np

from backthrough.errors import InputError
from backthrough.tables import read_text
from backthrough.tasks.shared.splits import PART_NAMES
from backthrough.wording import quoted

Piece = list[list[str]]  # frames of events

UNSPLIT = ""
LAYOUT = (
    "Give a list of pieces, each a list of frames, each a list of events, as in "
    '[[[60, 64], [62]], [[55], []]], or three such lists under "train", "valid" and "test".'
)
_LISTS = (list, tuple, np.ndarray)


def read_parts(data: Any, encoding: str | None = None) -> dict[str, list[Piece]]:
    """The pieces under each of `PARTS` that the data has, or all of them under `UNSPLIT`."""
    if isinstance(data, str | os.PathLike):
        data = _parse(read_text(data, encoding), os.fspath(data))
    if not isinstance(data, Mapping):
        return {UNSPLIT: _pieces(data, UNSPLIT)}
    parts = {}
    for key, pieces in data.items():
        part = PART_NAMES.get(str(key).strip().casefold())
        if part is None:
            raise InputError(f"{quoted(key)} is not a part of the split. {LAYOUT}")
        if part in parts:
            raise InputError(f"The data has two {part} parts; the second is {quoted(key)}.")
        parts[part] = _pieces(pieces, part)
    if not parts:
        raise InputError(f"The data is empty. {LAYOUT}")
    return parts


def _parse(text: str, name: str) -> Any:
    if not text.strip():
        raise InputError(f"{name} is empty. {LAYOUT}")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{name} is not JSON at {where}: {error.msg}. {LAYOUT}") from error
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


def _pieces(pieces: Any, part: str) -> list[Piece]:
    whole = f"The {part} part" if part else "The data"
    if not isinstance(pieces, _LISTS):
        raise InputError(f"{whole} is not a list of pieces. {LAYOUT}")
    if not len(pieces):
        raise InputError(f"{whole} has no pieces.")
    where = f"{part} piece".strip().capitalize()
    checked = [_piece(piece, f"{where} {number}") for number, piece in enumerate(pieces, 1)]
    if _is_dense(checked):
        raise InputError(
            f"{whole} has a value for every event in each frame. List only the events that are on: "
            "[0, 0, 1, 1] is [2, 3]."
        )
    return checked


def _piece(frames: Any, where: str) -> Piece:
    if not isinstance(frames, _LISTS):
        raise InputError(f"{where} is {quoted(frames)}, not a list of frames. {LAYOUT}")
    piece = []
    for number, frame in enumerate(frames, 1):
        if not isinstance(frame, (*_LISTS, set, frozenset)):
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
    """The event's name, or "" if it cannot be one. 60, 60.0 and "60" are the same event."""
    if isinstance(event, str):
        return unicodedata.normalize("NFC", event.strip())
    if isinstance(event, numbers.Real) and not isinstance(event, bool) and event % 1 == 0:
        return str(int(event))  # type: ignore[call-overload]
    return ""


def _is_dense(pieces: list[Piece]) -> bool:
    """A roll of flags or of velocities would otherwise pass for events named "0", "1" and so on."""
    frames = [frame for piece in pieces for frame in piece]
    flags = all(event in ("0", "1") for frame in frames for event in frame)
    mostly_zeros = 2 * sum(frame.count("0") for frame in frames) > sum(map(len, frames))
    return (flags or mostly_zeros) and any(len(frame) > len(set(frame)) for frame in frames)
