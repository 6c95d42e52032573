"""From a cell's name, or `file.py:Class`, to its class."""

import hashlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from backthrough.cells import CELLS, Cell
from backthrough.errors import InputError


def load_cell(cell: str | type) -> type[Cell]:
    """The class that `cell` names. Naming a file runs it."""
    if isinstance(cell, type) and issubclass(cell, Cell):
        return cell
    if not isinstance(cell, str):
        raise InputError(
            f"A cell is given by its name or as a subclass of backthrough.Cell, not as {cell!r}."
        )
    if cell.lower() in CELLS:
        return CELLS[cell.lower()]
    file, _, name = cell.rpartition(":")
    if not file.endswith(".py"):
        raise InputError(f"There is no cell {cell!r}. Use {', '.join(CELLS)}, or file.py:Class for your own.")
    found = getattr(_run_file(Path(file).expanduser()), name, None)
    if not (isinstance(found, type) and issubclass(found, Cell)):
        raise InputError(f"{file} defines no subclass of backthrough.Cell called {name!r}.")
    return found


def _run_file(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the cell's file {path}: {error.strerror}.") from error
    # Named by content: one file gives one class, and an edited file is run again.
    name = f"backthrough_cell_{hashlib.sha256(source).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            exec(compile(source, path, "exec"), module.__dict__)
        except Exception as error:
            del sys.modules[name]
            raise InputError(f"Running {path} failed with {type(error).__name__}: {error}") from error
    return sys.modules[name]
