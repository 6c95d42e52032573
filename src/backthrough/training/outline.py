"""A model's sizes are found before any memory is given to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode


def outline(build: Callable[[], nn.Module]) -> nn.Module | None:
    """Build a model whose weights have shapes and no values. Return None if `build` needs their values."""
    try:
        with torch.random.fork_rng(devices=[]), torch.device("meta"), _SkipFilling():
            return build()
    except Exception:  # A user's cell may raise anything. A true fault shows again in the real build.
        return None


def stored_numbers(model: nn.Module) -> int:
    """Count the numbers in a model's `state_dict`."""
    return sum(value.numel() for value in model.state_dict().values())


class _SkipFilling(TorchFunctionMode):
    """On the meta device these calls do nothing but import PyTorch's compiler, which takes seconds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("normal_", "mul_"):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})
