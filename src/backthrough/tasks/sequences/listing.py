"""A listing is a table that names a file in each row. The files lie beside it, or in its zip archive."""

import os
import posixpath
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

import pandas as pd

from backthrough.errors import InputError
from backthrough.files import files_below
from backthrough.settings.sequences import SOUND_SUFFIXES, SequencesSettings
from backthrough.tables import ReadOptions, Table, load_table
from backthrough.tables.files.unpacking import TABLE_SUFFIXES, table_in
from backthrough.tasks.shared.splits import PART_NAMES
from backthrough.wording import listed, quoted


def _is_paperwork(name: str) -> bool:
    """Tell what a data set's authors or the file manager put beside the data."""
    return name.lower().startswith(("readme", "licen", "thumbs.db", "desktop.ini"))


def is_sound(name: str) -> bool:
    return name.lower().endswith(SOUND_SUFFIXES)


@dataclass
class Listing:
    table: Table
    column: str
    folder: Path
    archive: zipfile.ZipFile | None = None
    inside: str = ""  # The table lies in this folder of the archive.
    folders: Sequence[str] = ()  # These columns were made of the names of the files' folders.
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
        top = sorted(each.name for each in path.iterdir() if each.is_file() and each.name[0] != ".")
        below = [each.relative_to(path).as_posix() for each in files_below(path, settings.folder_suffixes)]
        nested = [name for name in below if "/" in name and "readme" not in name.lower()]
        beside = [name for name in top if not _is_paperwork(name)]
        names = [*filter(is_sound, top)] or [*filter(is_sound, nested)] or beside or nested
        yield _listing_of(names, path, settings.files)
        return
    if path is not None and (names := packed_sounds(path)):
        with zipfile.ZipFile(path) as archive:
            yield replace(_listing_of(names, path.parent, settings.files), archive=archive)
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


def packed_sounds(path: Path) -> list[str]:
    """List the sounds of a zip that holds no table to name them."""
    if path.suffix.lower() != ".zip":
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            members = [name for name in archive.namelist() if not PurePosixPath(name).name.startswith(".")]
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return []  # The reader of tables says what is wrong with it.
    tabled = any(PurePosixPath(name.lower()).suffix in TABLE_SUFFIXES for name in members)
    return [] if tabled else sorted(filter(is_sound, members))


def lone_file(path: Path, column: str) -> Listing:
    return _listing_of([path.name], path.parent, column)


def _listing_of(names: list[str], folder: Path, column: str) -> Listing:
    if not names:
        raise InputError(f"There is no file in {folder}.")
    # Each level of folders that tells the files apart becomes a column.
    levels = pd.DataFrame([name.split("/")[:-1] for name in names]).fillna("")
    varied = [cells for _, cells in levels.items() if cells.nunique() > 1]
    parts = [cells for cells in varied if cells.str.casefold().isin(list(PART_NAMES)).all()][:1]
    others = [cells for cells in varied if not any(cells is part for part in parts)]
    columns = {f"folder {at}" if others[1:] else "folder": cells for at, cells in enumerate(others, 1)}
    columns |= {"part": parts[0]} if parts else {}
    table = Table(pd.DataFrame({**columns, column: names}), "the files", line_word="file")
    return Listing(table, column, folder, folders=list(columns))


def roles_from_folders(listing: Listing, settings: SequencesSettings) -> SequencesSettings:
    """Take the folders' names as classes, and train and test folders as the split, unless flags say otherwise."""
    frame, levels = listing.table.frame, [name for name in listing.folders if name != "part"]
    if "part" in listing.folders and not (settings.folds or settings.test or settings.split_column):
        settings = replace(settings, split_column="part")
    if settings.label or settings.target or not levels:
        return settings
    if levels[1:]:
        examples = listed(f"{quoted(name)} (such as {quoted(frame[name].iloc[0])})" for name in levels)
        raise InputError(
            f"The files lie in several levels of folders: {examples}. Name the classes' with --label."
        )
    tables = (
        []
        if listing.archive
        else [each for each in listing.folder.iterdir() if each.suffix.lower() in TABLE_SUFFIXES]
    )
    if tables or frame["folder"].str.fullmatch(r"(?i)(fold|split|part|batch)[ _-]?\d+").all():
        raise InputError(
            f"The folders' names, such as {quoted(frame['folder'].iloc[0])}, may be no classes. If they are, give "
            "--label folder. If a table lists the files, give that table, with --files and --label."
        )
    listing.table.notes.append("Took the name of each file's folder as its class.")
    return replace(settings, label="folder")


def named_files(data: Any, settings: SequencesSettings) -> list[Path]:
    """List the files outside `data` itself that its table names."""
    on_disk = isinstance(data, str | os.PathLike) and Path(data).expanduser().is_file()
    if not (on_disk or isinstance(data, pd.DataFrame)):  # A pipe can be read only once.
        return []
    with open_listing(data, settings, []) as listing:
        sources = (listing.source(row) for row in range(len(listing.names)))
        return [source for source in sources if isinstance(source, Path)]
