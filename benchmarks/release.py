"""Load the last release from the repository's history, under another name, to race it in one process.

BACKTHROUGH_RELEASE names another commit to take its place.
"""

import atexit
import dataclasses
import importlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

COMMIT, NAME = os.environ.get("BACKTHROUGH_RELEASE", "aef5de3"), "backthrough_released"


def source(name):
    """Unpack that version's package under `name`, and return the folder that holds it."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    command = ["git", "archive", f"--prefix={name}/", f"{COMMIT}:src/backthrough"]
    with tarfile.open(
        fileobj=io.BytesIO(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    ) as files:
        files.extractall(folder, filter="data")
    return folder


def released(target):
    """Return that version's package, which generates code for `target`."""
    folder = source(NAME)
    for path in folder.rglob("*.py"):
        path.write_text(path.read_text("utf-8").replace("backthrough", NAME), "utf-8")
    sys.path.append(str(folder))
    backend = importlib.import_module(f"{NAME}.engine.cpu.backend")
    fields = dataclasses.fields(backend.host())
    own = dataclasses.replace(backend.host(), **{each.name: getattr(target, each.name) for each in fields})
    backend.host = lambda: own
    return importlib.import_module(NAME)
