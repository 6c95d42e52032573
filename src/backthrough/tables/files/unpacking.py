"""A path gives the bytes of one table, unpacked."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from backthrough.errors import InputError
from backthrough.tables.limits import check_bytes
from backthrough.wording import listed, quoted

_OPENERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".jsonl", ".sav", ".xes"}
_DAMAGE = (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_BLOCK = 2**24


def read_bytes(path: Path) -> bytes:
    """Read the file's content, out of its gzip, bzip2, xz or zip wrapper."""
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file in it.")
        check_bytes(path.stat().st_size, path.name)
        content = path.read_bytes()
    except FileNotFoundError:
        raise InputError(f"There is no file {path}.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}.") from None
    try:
        return _unpack(content, path.name)
    except _DAMAGE as error:
        raise InputError(
            f"{path.name} is cut off or damaged, and cannot be unpacked ({error}). Fetch or save it again."
        ) from None


def read_blocks(path: Path) -> Iterator[bytes]:
    """Read a file that may be too large to hold, a block at a time."""
    try:
        with path.open("rb") as file:
            head = file.peek(8)
            opener = next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), None)
            stream, size = file if opener is None else opener(file), 0
            check_bytes(path.stat().st_size, path.name)
            while block := stream.read(2**20):
                check_bytes(size := size + len(block), path.name)
                yield block
    except _DAMAGE as error:
        raise InputError(f"{path.name} is cut off or damaged, and cannot be unpacked ({error}).") from None


def _unpack(content: bytes, name: str) -> bytes:
    if content.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _unzip(content, name)
    opener = next((opener for magic, opener in _OPENERS.items() if content.startswith(magic)), None)
    if opener is None:
        return content
    # Measure before keeping anything, so that a file past the limit costs no memory.
    with opener(io.BytesIO(content)) as stream:
        while stream.read(_BLOCK):
            check_bytes(stream.tell(), name)
        stream.seek(0)
        return bytes(stream.read())


def _unzip(content: bytes, name: str) -> bytes:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        check_bytes(sum(member.file_size for member in archive.infolist()), name)
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            return content  # a workbook is a zip too
        try:
            return archive.read(table_in(archive, name))
        except RuntimeError as error:  # a password, or a method that zipfile lacks
            raise InputError(f"{name} cannot be unpacked ({error}). Unpack it yourself.") from None


def table_in(archive: zipfile.ZipFile, name: str) -> str:
    """Name the one table among an archive's members."""
    files = [
        member
        for member in archive.namelist()
        if not member.endswith("/") and not PurePosixPath(member).name.startswith(".")
    ]
    tables = (
        [member for member in files if PurePosixPath(member.lower()).suffix in TABLE_SUFFIXES]
        or [member for member in files if "readme" not in member.lower()]
        or files
    )
    if not tables:
        raise InputError(f"{name} is an empty archive.")
    if len(tables) > 1:
        raise InputError(
            f"{name} holds several files: {listed(map(quoted, tables))}. Unpack it and name one."
        )
    return tables[0]
