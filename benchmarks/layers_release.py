"""Load the layers of version 0.1.0 from the repository's history, under another name, to race them in one process."""

import atexit
import dataclasses
import importlib
import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

COMMIT, NAME = "963f9da", "backthrough_0_1"


def released_layers(target):
    """Return that version's `nn`, which generates code for `target`."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    command = ["git", "archive", f"--prefix={NAME}/", f"{COMMIT}:src/backthrough"]
    with tarfile.open(
        fileobj=io.BytesIO(subprocess.check_output(command, cwd=Path(__file__).parents[1]))
    ) as files:
        files.extractall(folder, filter="data")
    for path in folder.rglob("*.py"):
        path.write_text(path.read_text("utf-8").replace("backthrough", NAME), "utf-8")
    sys.path.append(str(folder))
    plans = importlib.import_module(f"{NAME}.engine.plans")
    own = type(plans.host())(*dataclasses.astuple(target))
    plans.host = lambda: own
    return importlib.import_module(f"{NAME}.nn")
