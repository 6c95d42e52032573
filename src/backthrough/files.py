"""Files are written whole or not at all, and those of a run folder are never reached through a link."""

import errno
import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path

from platformdirs import user_cache_path

from backthrough.errors import InputError
from backthrough.memory import memory_limit

DRAFTS = ".*.backthrough.partial"
"""A process that is killed while it writes may leave a file of this pattern behind."""

_JUNCTION = 0xA0000003  # Windows gives this tag to its own kind of link to a folder.


def cache_folder(name: str) -> Path:
    """Name a folder for what can be computed again."""
    return Path(os.environ.get("BACKTHROUGH_CACHE") or user_cache_path("backthrough")) / name


def files_below(folder: Path, suffixes: Collection[str]) -> list[Path]:
    """List in order the files with these endings in a folder and below it, leaving out hidden ones and run folders."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        is_run = "settings.json" in names and "models" in folders
        folders[:] = [name for name in folders if not (name.startswith(".") or is_run)]
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        found += [path for path in paths if path.suffix.lower() in suffixes and path.is_file()]
    return sorted(found)


def checksum(document: Mapping[str, object]) -> str:
    """Hash a JSON document's values and not its text, so that a change of line endings does no harm."""
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def write_whole(contents: Mapping[Path, bytes]) -> None:
    """Give each path its content. No path changes until every content is on the disk.

    A link at a path is replaced, so its target stays as it is.
    """
    drafts = {path: path.with_name(DRAFTS.replace("*", uuid.uuid4().hex)) for path in contents}
    try:
        for path, draft in drafts.items():
            with open(draft, "xb") as file:
                if path.is_file() and not path.is_symlink():
                    shutil.copymode(path, draft)
                file.write(contents[path])
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            os.replace(draft, path)
    finally:
        for draft in drafts.values():
            draft.unlink(missing_ok=True)


def write_outputs(contents: Mapping[Path, bytes]) -> None:
    """Write whole to paths that the user named, which may be their own links, pipes or devices."""
    files = {}
    try:
        for path, content in contents.items():
            if path.exists() and not path.is_file():
                path.write_bytes(content)
            elif path.exists() and not os.access(path, os.W_OK):
                raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                files[Path(os.path.realpath(path))] = content
        write_whole(files)
    except OSError as error:
        raise InputError(f"Cannot write {' and '.join(map(str, contents))}: {error.strerror}.") from error


def check_plain(path: Path) -> None:
    """Refuse a link, a pipe or a device. A path with nothing at it passes."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return
    ordinary = stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)
    if not ordinary or getattr(status, "st_reparse_tag", None) == _JUNCTION:
        raise InputError(
            f"{path} is a link or a special file, and none in a run folder is followed. "
            "Delete it, or put a copy of what it points to in its place."
        )


def read_plain(path: Path) -> bytes:
    """Read an ordinary file. A sparse one can claim any size while it takes no room on the disk."""
    check_plain(path)
    size = path.stat().st_size
    if size > memory_limit() / 2:  # Its parsed form needs as much again.
        raise InputError(f"{path} is too large for the memory here, at {size / 1e9:,.1f} GB.")
    return path.read_bytes()
