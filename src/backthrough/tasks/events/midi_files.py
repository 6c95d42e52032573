"""The MIDI files of a folder or a zip are listed, and held to the limits, before any is read."""

import os
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from backthrough.errors import InputError
from backthrough.files import files_below
from backthrough.settings.events import EventsSettings
from backthrough.wording import quoted

MOST_FILES = 50_000
MOST_BYTES_A_FILE = 2**23
MOST_BYTES = 2**28  # of all files, unpacked

_SUFFIXES = EventsSettings.folder_suffixes


class MidiFile(NamedTuple):
    name: str  # within the folder or zip, with / between its parts
    size: int
    read: Callable[[], bytes]


def is_midi(data: object) -> bool:
    """Tell whether `data` names a folder, a MIDI file or a zip that holds some."""
    if not isinstance(data, str | os.PathLike):
        return False
    path = Path(data).expanduser()
    if path.is_dir() or path.suffix.lower() in _SUFFIXES:
        return True
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return False
    with _unpacking(path.name), zipfile.ZipFile(path) as archive:
        return bool(_members(archive))


@contextmanager
def midi_files(path: Path) -> Iterator[list[MidiFile]]:
    """List the files in the order of their names."""
    if not path.exists():
        raise InputError(f"There is no file {path}.")
    if path.is_dir():
        found = {each.relative_to(path).as_posix(): each for each in files_below(path, _SUFFIXES)}
        yield _checked([_plain(name, each) for name, each in found.items()], path)
    elif path.suffix.lower() in _SUFFIXES:
        yield _checked([_plain(path.name, path)], path)
    else:
        with zipfile.ZipFile(path) as archive:
            packed = [
                MidiFile(member.filename, member.file_size, partial(_unpack, archive, member))
                for member in _members(archive)
            ]
            yield _checked(packed, path)


def _plain(name: str, path: Path) -> MidiFile:
    def read() -> bytes:
        with open(path, "rb") as file:
            return file.read(MOST_BYTES_A_FILE)

    return MidiFile(name, path.stat().st_size, read)


def _members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    """Leave out hidden files, as macOS adds one for each real one."""
    names = ((member, PurePosixPath(member.filename.lower())) for member in archive.infolist())
    return [member for member, name in names if name.suffix in _SUFFIXES and not name.name.startswith(".")]


def _unpack(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    # Only these two methods stop at the size that the directory states.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError(
            f"{quoted(member.filename)} is packed by an unusual method. Unpack the zip yourself."
        )
    with _unpacking(quoted(member.filename)), archive.open(member) as file:
        return file.read(member.file_size)


@contextmanager
def _unpacking(name: str) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, RuntimeError, ValueError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"{name} is damaged or has a password, and cannot be unpacked ({error}).") from None


def _checked(files: list[MidiFile], path: Path) -> list[MidiFile]:
    if not files:
        raise InputError(f"{path} is a folder with no .mid or .midi file. Name a file in it.")
    if len(files) > MOST_FILES:
        raise InputError(f"{path} has {len(files):,} MIDI files, and the limit is {MOST_FILES:,}.")
    largest, total = max(files, key=lambda file: file.size), sum(file.size for file in files)
    for what, size, limit in (
        (quoted(largest.name), largest.size, MOST_BYTES_A_FILE),
        (f"The MIDI in {path}", total, MOST_BYTES),
    ):
        if size > limit:
            raise InputError(
                f"{what} takes {size / 2**20:,.1f} MiB unpacked, and the limit is {limit >> 20} MiB."
            )
    return sorted(files, key=lambda file: file.name)
