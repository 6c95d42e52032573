"""From a caller's options to settings, cells and a folder."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from backthrough.cells import CELLS
from backthrough.compare.search.space import searched_settings
from backthrough.errors import InputError
from backthrough.runs import RunFolder
from backthrough.settings import Execution, Settings, cell_name, settings_class
from backthrough.settings.options import check_names
from backthrough.tables import read_text
from backthrough.tasks import task_class


@dataclass(frozen=True)
class Request:
    settings: Settings
    execution: Execution
    cells: dict[str, Any]
    """What the task builds each cell from, by the cell's name."""
    folder: RunFolder
    searched: tuple[str, ...]
    """`--tune` varies these settings."""


def read_request(task: str, data: Any, options: Mapping[str, Any]) -> Request:
    """Check all that can be checked without the data. Options given directly beat a `config` file's."""
    options = dict(options)
    if (config := options.pop("config", None)) is not None:
        options = _read_config(Path(config).expanduser()) | options
    check_names(options, settings_class(task), Execution)
    how = {field.name: options.pop(field.name) for field in fields(Execution) if field.name in options}
    execution = Execution.from_dict(how)
    if execution.cluster is None:
        _check_device(execution.device)

    classes: dict[str, type] = {}
    if "cells" in options:
        given = options["cells"]
        given = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        classes = {_spec(cell): cell for cell in given if isinstance(cell, type)}
        options["cells"] = [_spec(cell) if isinstance(cell, type) else cell for cell in given]
    settings = settings_class(task).from_dict(options)
    load_cell = task_class(task).preparation_class.load_cell
    cells = {cell_name(spec): load_cell(classes.get(spec, spec)) for spec in settings.cells}
    searched = searched_settings(settings, [name for name, value in options.items() if value is not None])
    return Request(
        settings, execution, cells, RunFolder(execution.out or _default_folder(task, data)), searched
    )


def _read_config(path: Path) -> dict[str, Any]:
    try:
        values = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"The config file {path} is not TOML: {error}.") from error
    return {name.replace("-", "_"): value for name, value in values.items()}


def _check_device(name: str) -> None:
    try:
        torch.ones(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).strip().splitlines()[0].partition(". ")[0].rstrip(".")
        raise InputError(f"PyTorch cannot use --device {name} here: {cause}.") from error


def _spec(cell: type) -> str:
    shipped = (name for name, known in CELLS.items() if known is cell)
    return next(shipped, f"{cell.__module__}:{cell.__name__}")


def _default_folder(task: str, data: Any) -> Path:
    stem = Path(data).name.partition(".")[0] if isinstance(data, str | os.PathLike) else ""
    return Path("runs", stem or task)
