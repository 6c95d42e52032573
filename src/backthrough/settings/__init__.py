"""Settings: frozen dataclasses, declared once for the CLI, Python and the run folder.

A task `name` keeps its settings in `settings/name.py`, as `NameSettings`. Nothing here
imports PyTorch or pandas, so that `backthrough --help` answers at once.
"""

from importlib import import_module

from backthrough.settings.common import (
    Execution,
    PredictOptions,
    SequenceSettings,
    Settings,
    StreamSettings,
    UpdateOptions,
    cell_name,
)
from backthrough.settings.options import flag

__all__ = [
    "TASKS",
    "Execution",
    "PredictOptions",
    "SequenceSettings",
    "Settings",
    "StreamSettings",
    "UpdateOptions",
    "cell_name",
    "flag",
    "settings_class",
]

TASKS = ("series", "text", "trees", "events", "sequences")


def settings_class(task: str) -> type[Settings]:
    """The settings of one of `TASKS`."""
    module = import_module(f"backthrough.settings.{task}")
    found: type[Settings] = getattr(module, f"{task.title()}Settings")
    return found
