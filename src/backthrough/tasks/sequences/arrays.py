"""Arrays in Python, and the .ts format of the UEA archive, hold sequences whose channels have no names."""

import os
import re
from collections.abc import Mapping, Sized
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings import flag
from backthrough.settings.sequences import Arrays, SequencesSettings
from backthrough.tables import Table, read_text
from backthrough.tables.codes import split_missing
from backthrough.tasks.sequences.recordings import Recordings, check_size
from backthrough.tasks.shared.arrays import Floats
from backthrough.wording import counted

_SHAPES = "Give an array of (sequences, steps, channels), or a list of arrays of (steps, channels)."


def read_arrays(data: Any, settings: SequencesSettings, *, labelled: bool) -> Recordings:
    sequences, given = data if isinstance(data, Arrays) else (data, {})
    if isinstance(sequences, pd.DataFrame | str | os.PathLike):
        raise InputError(
            f"With a table, `{next(iter(given))}` must be a name. Values go with arrays of sequences."
        )
    if isinstance(sequences, Mapping) or not isinstance(sequences, Sized):
        raise InputError(f"The sequences cannot be a {type(sequences).__name__} here. {_SHAPES}")
    about = Table(
        pd.DataFrame({"sequence": range(1, len(sequences) + 1)}), "the arrays", line_word="sequence"
    )
    arrays = [_as_steps(each, about.where(at), settings) for at, each in enumerate(sequences)]  # type: ignore[arg-type, var-annotated]
    if labelled and settings.channels is None and len({len(each) for each in arrays}) == 1:
        length, width = arrays[0].shape
        if width > length:
            raise InputError(
                f"The axes look swapped: a sequence would have {counted(length, 'step')} of {width:,} channels. For "
                'arrays of (channels, steps), as aeon and MNE have them, transpose each or give channels="first". '
                'If this is meant, give channels="last".'
            )
    recordings = from_arrays(about, arrays, settings)
    for name, values in given.items():
        if name == "test":
            continue
        if not isinstance(values, Sized) or len(values) != len(arrays):
            raise InputError(f"`{name}` needs an entry for each of the {counted(len(arrays), 'sequence')}.")
        entries = [np.asarray(each) for each in values]  # type: ignore[attr-defined]
        if all(each.size == 1 for each in entries):
            about.frame[name] = [each.item() for each in entries]
            continue
        for at, (each, steps) in enumerate(zip(entries, arrays, strict=True)):
            if each.shape not in ((len(steps),), (len(steps), 1)):
                raise InputError(
                    f"Sequence {at + 1} has {counted(len(steps), 'step')}, but its `{name}` has the shape "
                    f"{each.shape}. Give one value, or one for each step."
                )
        kept = zip(entries, recordings.lengths, strict=True)
        recordings.steps[name] = [value for each, length in kept for value in each.ravel()[:length].tolist()]
    return recordings


def _as_steps(sequence: Any, where: str, settings: SequencesSettings) -> Floats:
    try:
        steps = np.asarray(sequence, np.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"In {where}, the values are not an array of numbers ({error}). {_SHAPES}") from None
    if steps.ndim not in (1, 2):
        raise InputError(f"In {where}, the values have the shape {steps.shape}. {_SHAPES}")
    return steps[:, None] if steps.ndim == 1 else steps.T if settings.channels == "first" else steps


def read_ts(path: Path, settings: SequencesSettings, *, labelled: bool) -> Recordings:
    """After its header, the file has a line for each sequence: its channels and its target, between colons."""
    lines = [
        (number, line.strip())
        for number, line in enumerate(read_text(path, settings.encoding).split("\n"), 1)
    ]
    lines = [(number, line) for number, line in lines if line and line[0] not in "#%"]
    start = next((at for at, (_, line) in enumerate(lines) if line.lower() == "@data"), None)
    if start is None:
        raise InputError(f"{path.name} has no line that says @data, so it is not in the .ts format.")
    flags = {line.split()[0].lower() for _, line in lines[:start] if re.match(r"(?i)@\w+\s+true\b", line)}
    if "@timestamps" in flags:
        raise InputError(f"{path.name} has time stamps. Write it as a long table, and give --id and --time.")
    has_target, cases = bool(flags & {"@classlabel", "@targetlabel"}), lines[start + 1 :]
    if labelled and not has_target:
        raise InputError(
            f"{path.name} has no targets: its header says neither @classLabel nor @targetLabel true."
        )
    frame = pd.DataFrame({"sequence": range(1, len(cases) + 1)})
    about = Table(frame, path.name, lines=np.array([number for number, _ in cases]), line_word="line")
    if not (settings.label or settings.target):
        settings = (
            replace(settings, target="target")
            if "@targetlabel" in flags
            else replace(settings, label="class")
        )
    declared = next(
        (line.lower().split()[2:] for _, line in lines[:start] if line.lower().startswith("@classlabel")), []
    )
    ends = [re.sub(r"\.0+$", "", line.rpartition(":")[2].strip().lower()) for _, line in cases]
    named = {re.sub(r"\.0+$", "", name) for names in declared for name in names.split(",")}
    if cases and declared and ends[-1] not in {*named, *ends[:-1], "?"}:
        raise InputError(
            f"{path.name}, line {cases[-1][0]}, is cut off: it ends in no class that the header names."
        )
    arrays, targets = [], list[Any]()
    for number, line in cases:
        channels = line.split(":")
        if has_target:
            targets.append(channels.pop().strip())
        try:
            if len({channel.count(",") for channel in channels}) != 1 or "," in "".join(targets[-1:]):
                raise ValueError("it is cut off, or its channels differ in length")
            arrays.append(np.array([channel.replace("?", "nan").split(",") for channel in channels], float).T)
            if labelled and settings.target:
                targets[-1] = float(targets[-1].replace("?", "nan"))
        except ValueError as error:
            raise InputError(f"{path.name}, line {number}, cannot be read: {str(error)[:100]}.") from None
    if labelled:
        frame[settings.label or settings.target] = targets
    return from_arrays(about, arrays, settings)


def from_arrays(about: Table, arrays: list[Floats], settings: SequencesSettings) -> Recordings:
    """Steps at the end of a sequence that have no value at all are padding."""
    if not arrays:
        raise InputError(f"There is no sequence in {about.name}.")
    if given := [name for name in ("id", "time", "files") if getattr(settings, name)]:
        raise InputError(
            f"{flag(given[0])} names a column of a table, and so does not apply to {about.name}."
        )
    width, codes = arrays[0].shape[1], [np.inf, -np.inf, *split_missing(settings.missing)[0]]
    check_size(np.array([len(each) for each in arrays]), width, about.where)
    kept = []
    for at, steps in enumerate(arrays):
        where = f"{about.name}, {about.where(at)}"
        if steps.shape[1] != width:
            raise InputError(
                f"In {where}, a step has {counted(steps.shape[1], 'channel')}, and in the first sequence "
                f"{width:,}."
                + " Steps must be the first axis, so transpose each array."
                * (len(steps) == len(arrays[0]) and about.lines is None)
            )
        steps = np.where(np.isin(steps, codes), np.nan, steps)
        if not len(filled := np.flatnonzero(~np.isnan(steps).all(1))):
            raise InputError(f"In {where}, there is no value.")
        kept.append(steps[: filled[-1] + 1])
    about.notes.append(
        f"Found {counted(len(kept), 'sequence')} of {counted(width, 'channel')} in {about.name}."
    )
    return Recordings(
        about=about,
        ids=["sequence"],
        steps=pd.DataFrame(np.concatenate(kept), columns=[f"channel {at + 1}" for at in range(width)]),
        lengths=np.array([len(each) for each in kept]),
        channels=width,
        settings=settings,
    )
