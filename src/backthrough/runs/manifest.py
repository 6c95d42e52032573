"""What a run was made from, and whether a new command asks for the same."""

import os
import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from backthrough.errors import InputError
from backthrough.runs.checksums import UNREPEATABLE, code_checksum, data_checksum
from backthrough.runs.codec import decode
from backthrough.runs.own_cells import fixed_outputs
from backthrough.settings import TASKS, Settings, cell_name, flag, settings_class
from backthrough.tasks import task_class
from backthrough.version import __version__

UPDATE = "update"  # An updated run has the checksum of its newer data under this name.
NAMED = "named"  # The files that the data names have one checksum under this name.


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The content of `settings.json`."""

    task: str
    given: Settings
    """The command asked for these, with None wherever it left a value to the data."""
    settings: Settings
    """The last fold, whose models predict, resolved them to these."""
    data: str
    """The data's file name, or what kind of object it was."""
    checksums: dict[str, str]
    """Of "data", and of each further input file under its setting's name."""
    own_cells: dict[str, str]
    """A checksum of the code of each cell that the user wrote."""
    own_outputs: dict[str, list[float]] = field(default_factory=dict)
    """Those cells gave these `fixed_outputs`."""
    versions: dict[str, str]
    searched: tuple[str, ...] = ()
    """`--tune` varied these settings. A default that was typed stayed fixed, which `given` cannot show."""

    @classmethod
    def describe(
        cls,
        task: str,
        data: Any,
        settings: Settings,
        cells: Mapping[str, Any],
        searched: tuple[str, ...] = (),
    ) -> Self:
        files = {name: getattr(settings, name) for name in sorted(settings.input_files)}
        given = {name: each for name, each in {"data": data, **files}.items() if each is not None}
        checksums = {name: data_checksum(each, settings.folder_suffixes) for name, each in given.items()}
        if named := task_class(task).named_files(data, settings):
            checksums[NAMED] = data_checksum("".join(map(data_checksum, named)).encode())
        return cls(
            task=task,
            given=settings,
            settings=settings,
            searched=searched,
            data=Path(data).name if isinstance(data, str | os.PathLike) else type(data).__name__,
            checksums=checksums,
            own_cells={name: code_checksum(cells[name]) for name in settings.own_cells},
            own_outputs={name: fixed_outputs(cells[name]) for name in settings.own_cells},
            versions={
                "backthrough": __version__,
                "python": platform.python_version(),
                "torch": str(torch.__version__),
                "numpy": np.__version__,
                "pandas": pd.__version__,
            },
        )

    def to_dict(self) -> dict[str, Any]:
        return {**vars(self), "given": self.given.to_dict(), "settings": self.settings.to_dict()}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        if values["task"] not in TASKS:
            raise InputError(f"This version of Backthrough has no task {values['task']!r}. Upgrade it.")
        given, settings = map(settings_class(values["task"]).from_dict, (values["given"], values["settings"]))
        manifest: Self = decode(cls, values, {}, given=given, settings=settings)
        return manifest

    def changes(self, new: "Manifest") -> list[str]:
        """How `new` differs, in words. Files count by content, so they may move."""
        if new.task != self.task:
            return [f"it compares {self.task}"]
        if UPDATE in self.checksums:
            return ["it is an update of another run"]
        before, after = self._choices(), new._choices()
        found = [
            f"{flag(name)} was {_shown(before[name])} and is now {_shown(after[name])}"
            for name in before
            if before[name] != after[name]
        ]
        if not found and self.searched != new.searched:
            old, now = (", ".join(map(flag, each.searched)) for each in (self, new))
            found.append(f"--tune varied {old}, and would now vary {now}")
        for name in sorted({*self.checksums, *new.checksums}):
            what = {"data": "the data", NAMED: "a file that the data names"}.get(name, flag(name))
            old, now = self.checksums.get(name, ""), new.checksums.get(name, "")
            if old.startswith(UNREPEATABLE) or now.startswith(UNREPEATABLE):
                found.append(f"{what} came through a pipe, so it cannot be shown to be the same")
            elif old != now:
                found.append(f"{what} has changed")
        for name, checksum in self.own_cells.items():
            if new.own_cells.get(name, checksum) != checksum:
                found.append(f"the code of {name} has changed")
        return found

    def _choices(self) -> dict[str, Any]:
        values = {k: v for k, v in self.given.to_dict().items() if k not in self.given.input_files}
        return {**values, "cells": [cell_name(spec) for spec in self.given.cells]}


def _shown(value: Any) -> str:
    if value is None or value == []:
        return "not given"
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
