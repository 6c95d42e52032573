"""The trials of one cell on one fold share a file, which is written anew as each of them ends."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from backthrough.runs.files import distrusting, read_document, write_document
from backthrough.runs.folder import RunFolder
from backthrough.runs.results import ModelName

Values = dict[str, int | float | str]
"""These are the searched settings by name, with the size as `hidden`."""

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
_Figure = Annotated[float, msgspec.Meta(ge=-1e100, le=1e100)]


@dataclass(frozen=True, kw_only=True)
class TrialRecord:
    """A record says how one setting did on validation data in one round of a search."""

    cell: ModelName
    fold: _Count
    round: _Count
    number: _Count  # Every cell has the same settings under the same numbers, and 0 is the defaults.
    values: Values
    score: _Figure | None  # This is the task's first metric, or None if training diverged.
    loss: _Figure | None  # The lowest validation loss breaks ties.
    updates: _Count
    seconds: _Figure


def search_path(folder: RunFolder, cell: str, fold: int) -> Path:
    return folder.models / f"{msgspec.convert(cell, ModelName)}.fold{fold}.search.json"


def write_trials(path: Path, records: Iterable[TrialRecord]) -> None:
    path.parent.mkdir(exist_ok=True)
    ordered = sorted(records, key=lambda record: (record.round, record.number))
    write_document(path, {"trials": [asdict(record) for record in ordered]})


def read_trials(path: Path) -> list[TrialRecord]:
    """Read the finished trials. Their values are a record, to be checked and never to be trained with."""
    if not path.exists():
        return []
    with distrusting(path):
        return msgspec.convert(read_document(path)["trials"], list[TrialRecord])
