"""Every job stands behind one protocol. A task `name` is `tasks.name.NameTask`."""

from importlib import import_module
from typing import Any

from backthrough.tasks.protocol import Baseline, CellClass, Fold, Preparation, Refit, Task
from backthrough.tasks.records import Arrays, Fit, Outcome, Results, Samples, SavedModel, Shapes, check_shapes

__all__ = [
    "AnyFold",
    "AnyPreparation",
    "AnyTask",
    "Arrays",
    "Baseline",
    "CellClass",
    "Fit",
    "Fold",
    "Outcome",
    "Preparation",
    "Refit",
    "Results",
    "Samples",
    "SavedModel",
    "Shapes",
    "Task",
    "check_shapes",
    "task_class",
]

# Code that serves every task passes its settings, networks and batches on without looking into them.
AnyTask = Task[Any, Any, Any]
AnyFold = Fold[Any, Any, Any]
AnyPreparation = Preparation[Any, Any]


def task_class(name: str) -> type[AnyTask]:
    """Find the task that is named in `settings.TASKS`."""
    module = import_module(f"backthrough.tasks.{name}")
    found: type[AnyTask] = getattr(module, f"{name.title()}Task")
    return found
