"""A listing is a table that names a file in each row. The files lie beside it, or in its zip archive."""

import os
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from backthrough.errors import InputError
from backthrough.settings.sequences import SequencesSettings
from backthrough.tables import ReadOptions, Table, load_table
from backthrough.tables.files.unpacking import table_in
from backthrough.tasks.sequences.sound import OTHER_SUFFIXES, SUFFIXES
from backthrough.wording import quoted


def is_sound(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + OTHER_SUFFIXES)


@dataclass
class Listing:
    table: Table
    column: str
    folder: Path
    archive: zipfile.ZipFile | None = None
    inside: str = ""  # The table lies in this folder of the archive.
    names: list[str] = field(init=False)

    def __post_init__(self) -> None:
        self.names = [name.strip() for name in self.table.frame[self.column]]

    def describe(self, row: int) -> str:
        return f"The file {quoted(self.names[row], 200)} ({self.table.name}, {self.table.where(row)})"

    def source(self, row: int) -> Path | bytes:
        """Find a row's file, or refuse it. A member of the archive comes as its content."""
        if not (name := self.names[row]):
            raise InputError(
                f"{self.table.name}, {self.table.where(row)}, names no file in {quoted(self.column)}."
            )
        name = name.replace("\\", "/")  # The table may have been written on Windows.
        member = posixpath.normpath(posixpath.join(self.inside, name))
        path = self.folder / os.path.expanduser(name)
        found: Path | bytes = path
        try:
            if self.archive is not None and member in self.archive.NameToInfo:
                found = self.archive.read(member)
            elif not path.is_file():
                raise InputError(f"{self.describe(row)} is missing. There is no file {path.absolute()}.")
            if not (len(found) if isinstance(found, bytes) else path.stat().st_size):
                raise InputError(f"{self.describe(row)} is empty.")
        except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{self.describe(row)} cannot be read: {error}.") from None
        return found


@contextmanager
def open_listing(data: Any, settings: SequencesSettings, text: list[str]) -> Iterator[Listing]:
    """Read the table of `--files`. `--header`, `--delimiter` and `--sheet` are for the files, if those are tables."""
    assert settings.files is not None
    path = None if isinstance(data, pd.DataFrame) else Path(data).expanduser()
    if path is not None and path.is_dir():
        names = sorted(each.name for each in path.iterdir() if each.is_file() and each.name[0] != ".")
        yield _listing_of([name for name in names if is_sound(name)] or names, path, settings.files)
        return
    if path is not None and is_sound(path.name):
        yield lone_file(path, settings.files)
        return
    layout = {name: getattr(settings, name) for name in ("missing", "encoding", "decimal")}
    table = load_table(data, ReadOptions(**layout), text=[settings.files, *text])
    listing = Listing(table, table.column(settings.files, "--files"), Path() if path is None else path.parent)
    with ExitStack() as stack:
        if path is not None and path.suffix.lower() == ".zip":
            listing.archive = stack.enter_context(zipfile.ZipFile(path))
            listing.inside = posixpath.dirname(table_in(listing.archive, path.name))
        yield listing


def lone_file(path: Path, column: str) -> Listing:
    return _listing_of([path.name], path.parent, column)


def _listing_of(names: list[str], folder: Path, column: str) -> Listing:
    if not names:
        raise InputError(f"There is no file in {folder}.")
    return Listing(Table(pd.DataFrame({column: names}), "the files", line_word="file"), column, folder)


def named_files(data: Any, settings: SequencesSettings) -> list[Path]:
    """List the files outside `data` itself that its table names."""
    on_disk = isinstance(data, str | os.PathLike) and Path(data).expanduser().is_file()
    if not (on_disk or isinstance(data, pd.DataFrame)):  # A pipe can be read only once.
        return []
    with open_listing(data, settings, []) as listing:
        sources = (listing.source(row) for row in range(len(listing.names)))
        return [source for source in sources if isinstance(source, Path)]
