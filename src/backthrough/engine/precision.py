"""Kernels compute in float32 or float64. A step in a narrower type is computed in float32, and stored in its own."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

NARROW = frozenset({torch.bfloat16, torch.float16})
WIDE = frozenset({torch.float32, torch.float64})
SERVED = WIDE | NARROW


def autocast_type() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def float_types(arguments: Iterable[torch.dtype]) -> tuple[torch.dtype, frozenset[torch.dtype]]:
    """Return the type in which a step on such arguments is computed, and the types that it may stand for.

    A step that casts down to any other type may want that type's arithmetic, which the kernels do not have.
    """
    given = {*arguments, autocast_type()}
    if torch.float64 in given:
        return torch.float64, frozenset({torch.float64})
    return torch.float32, frozenset({torch.float32, *NARROW.intersection(given)})


def without_autocast() -> AbstractContextManager[Any]:
    return torch.autocast("cpu", enabled=False) if autocast_type() else nullcontext()


def without_kept_casts() -> AbstractContextManager[Any]:
    """Autocast keeps its casts of weights, and must neither hand us one nor keep one of ours."""
    return torch.autocast("cpu", dtype, cache_enabled=False) if (dtype := autocast_type()) else nullcontext()
