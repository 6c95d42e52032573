"""The UCR archive gives each sequence a row: in a table that begins with the class, or in ARFF."""

import io
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.sequences import SequencesSettings
from backthrough.tables import ReadOptions, Table, read_text
from backthrough.tables.files.opening import open_table
from backthrough.tables.lookup import match_column
from backthrough.tables.read import convert_cells
from backthrough.tables.series.inputs import require_numbers
from backthrough.tables.series.wide import times_in_names
from backthrough.tasks.sequences.arrays import from_arrays
from backthrough.tasks.sequences.recordings import Recordings
from backthrough.tasks.sequences.tabular import Known, marked_test, without_codes, words
from backthrough.wording import counted, quoted

_FIRST, _CHANNEL = "column 1", "channel 1"


def is_ucr_table(path: Path, options: ReadOptions) -> bool:
    """Nothing in such a table tells it from a long one without names, so the archive's naming must."""
    if not (re.search(r"_(TRAIN|TEST)(?i:\.(tsv|txt|csv))?(\.gz)?$", path.name) and path.is_file()):
        return False
    return open_table(path, options, []).frame.columns[0] == _FIRST


def read_wide(data: Any, settings: SequencesSettings, known: Known, *, labelled: bool) -> Recordings:
    """Read a table whose steps run across numbered columns. Without names, the first column is the target."""
    table = convert_cells(open_table(data, settings, words(settings)), settings, words(settings))
    if not (settings.label or settings.target):
        if _FIRST not in table.frame:
            raise InputError(f"Name the column of targets in {table.name} with --label or --target.")
        settings = replace(settings, label="class")
    frame, target = table.frame, str(settings.label or settings.target)
    if _FIRST in frame and not any(
        re.fullmatch(r"column \d+", name) for name in match_column(frame.columns, target)
    ):
        fractions = frame[_FIRST].dtype.kind == "f" and (frame[_FIRST] % 1 > 0).any()
        if labelled and settings.label and fractions:
            raise InputError(
                f"The first column of {table.name} holds no classes. For numbers, give --target a name."
            )
        if not (settings.label and fractions):
            table.notes.append(f"Took the first column as {quoted(target)}.")
            frame = table.frame = frame.rename(columns={_FIRST: target})
    roles = {
        found
        for name in [target, *words(settings), *settings.ignore]
        for found in match_column(frame.columns, name)
    }
    steps = list(times_in_names(name for name in frame.columns if name not in roles)[1])
    if len(steps) < 2:
        raise InputError(
            f"--wide needs a column for each step, numbered as t1, t2 and so on. {table.name} has none."
        )
    for name in steps:
        require_numbers(table, name, "A step")
    # All the steps are one channel, so its missing codes are judged on them together.
    channel = replace(table, frame=pd.DataFrame({_CHANNEL: frame[steps].to_numpy(np.float64).ravel()}))
    codes, real = without_codes(channel, [_CHANNEL], known, marked_test(table, settings).repeat(len(steps)))
    values = channel.frame[_CHANNEL].to_numpy().reshape(len(frame), len(steps), 1)
    table.notes.append(
        f"Took {counted(len(steps), 'column')}, {quoted(steps[0])} to {quoted(steps[-1])}, as steps."
    )
    others = frame.drop(columns=steps)
    table.frame = others if "sequence" in others else others.assign(sequence=range(1, len(frame) + 1))
    recordings = from_arrays(table, list(values), replace(settings, wide=True))
    return replace(recordings, codes=codes, real=real)


def read_arff(path: Path, settings: SequencesSettings, *, labelled: bool) -> Recordings:
    """The last attribute is the target. The others are steps, or one relation with a row for each channel."""
    from scipy.io import arff  # This import is slow.

    notes: list[str] = []
    text = re.sub(r"(?m)^[ \t]++", "", read_text(path, settings.encoding, notes))
    if not (data := re.search(r"(?im)^@data[ \t]*$", text)):
        raise InputError(f"{path.name} has no line that says @data, so it is not ARFF.")
    numbered = enumerate(text[data.start() :].split("\n"), text.count("\n", 0, data.start()) + 1)
    rows = [(number, line) for number, line in numbered if line.strip() and line[0] not in "%@"]
    # SciPy would pass over cells that are too many, and does not say where some are too few.
    for number, line in rows:
        if line.count(",") != rows[0][1].count(",") or line.count("'") % 2:
            raise InputError(
                f"{path.name}, line {number}, is cut off, or differs in length from the first row."
            )
    # SciPy makes a regular expression of a relation's name.
    for name in re.findall(r"(?im)^[ \t]*+@attribute(.*)relational", text[: data.start()]):
        if not re.fullmatch(r"[\w\s'.-]*", name):
            raise InputError(
                f"The name of the relation {quoted(name.strip())} in {path.name} must be a plain word."
            )
    try:
        # SciPy holds classes in ASCII.
        records, header = arff.loadarff(io.StringIO(text.encode("ascii", "xmlcharrefreplace").decode()))
    except (arff.ArffError, ValueError, LookupError, NotImplementedError, StopIteration, TypeError) as error:
        raise InputError(
            f"{path.name} is cut off, or is not ARFF of numbers and classes ({quoted(error, 100)})."
        ) from None
    names, kinds = header.names(), header.types()
    has_target = len(names) > 1 and (kinds[-1] == "nominal" or bool(re.match("(?i)target|class", names[-1])))
    if labelled and not has_target:
        raise InputError(f"The last attribute of {path.name} must hold classes, or be called target.")
    inputs = names[: len(names) - has_target]
    if inputs[1:] and re.fullmatch(r"(?i)'?(\w+_)?(id|index)'?", inputs[0]):
        notes.append(f"Set aside {quoted(inputs[0])}, which names a sequence and is no step.")
        inputs = inputs[1:]
    if [header[name][0] for name in inputs] == ["relational"]:
        tables = [pd.DataFrame(each) for each in records[inputs[0]]]
        if any(kind.kind != "f" for each in tables for kind in each.dtypes):
            raise InputError(f"The relation in {path.name} must hold only numbers.")
        arrays = [each.to_numpy(np.float64).T for each in tables]
    elif {header[name][0] for name in inputs} == {"numeric"} and all(
        line.count(",") < len(names) for _, line in rows[:1]
    ):
        arrays = list(np.column_stack([records[name] for name in inputs])[:, :, None])
    else:
        raise InputError(
            f"Each attribute of {path.name} but the last must be one step's number, and each cell have one."
        )
    frame = pd.DataFrame({"sequence": range(1, len(arrays) + 1)})
    if labelled:
        classes = kinds[-1] == "nominal"
        if not (settings.label or settings.target):
            settings = replace(settings, label="class") if classes else replace(settings, target="target")
        targets = records[names[-1]]
        frame[settings.label or settings.target] = [*map(_unescaped, targets)] if classes else targets
    lines = np.array([number for number, _ in rows])
    return from_arrays(Table(frame, path.name, notes, lines, "line"), arrays, settings)


def _unescaped(name: bytes) -> str:
    return re.sub(r"&#(\d{3,6});", lambda found: chr(int(found[1])), name.decode())
