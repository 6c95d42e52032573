"""Backpropagation through time and structure.

The names in `__all__` are the public interface. They load on first use, so that the command line starts
without importing PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from backthrough.version import __version__ as __version__

if TYPE_CHECKING:
    from backthrough import nn, structure
    from backthrough.cells import Cell
    from backthrough.compare import (
        compare_events,
        compare_sequences,
        compare_series,
        compare_text,
        compare_trees,
    )
    from backthrough.engine.reference import reference
    from backthrough.errors import InputError
    from backthrough.explanation import explain
    from backthrough.flow import gradient_flow
    from backthrough.loops.acceleration import accelerate
    from backthrough.nn.conformance import check_cell
    from backthrough.nn.scanning import scan
    from backthrough.runs import load
    from backthrough.streaming import stream
    from backthrough.tables import read_table
    from backthrough.training.initialisation import initialise
    from backthrough.training.truncation import truncated

__all__ = [
    "Cell",
    "InputError",
    "accelerate",
    "check_cell",
    "compare_events",
    "compare_sequences",
    "compare_series",
    "compare_text",
    "compare_trees",
    "explain",
    "gradient_flow",
    "initialise",
    "load",
    "nn",
    "read_table",
    "reference",
    "scan",
    "stream",
    "structure",
    "truncated",
]

_HOMES = {
    "Cell": "cells",
    "InputError": "errors",
    "accelerate": "loops.acceleration",
    "check_cell": "nn.conformance",
    "compare_events": "compare",
    "compare_sequences": "compare",
    "compare_series": "compare",
    "compare_text": "compare",
    "compare_trees": "compare",
    "explain": "explanation",
    "gradient_flow": "flow",
    "initialise": "training.initialisation",
    "load": "runs",
    "read_table": "tables",
    "scan": "nn.scanning",
    "reference": "engine.reference",
    "stream": "streaming",
    "truncated": "training.truncation",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
