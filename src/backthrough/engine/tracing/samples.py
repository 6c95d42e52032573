"""A transform of `torch.func` wraps tensors, and a wrapper has no memory.

So a step is recorded and tried outside the transforms, on one sample of each tensor.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from backthrough.engine import torch_private
from backthrough.engine.tracing.calls import replaced


def needs_gradient(tensor: Tensor | None) -> bool:
    """Say whether any transform, or autograd below them all, follows the tensor."""
    return tensor is not None and any(each.requires_grad for each, _ in torch_private.wrappers(tensor))


def is_mapped(tensor: Tensor) -> bool:
    """Say whether the tensor stands for several samples."""
    return any(axis is not None for _, axis in torch_private.wrappers(tensor))


class Samples(TorchFunctionMode):
    """This mode puts a plain tensor in the place of each wrapped one: its first sample."""

    def __init__(self) -> None:
        self._samples: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}

    def sample(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._samples:
            with torch_private.without_function_modes(), torch_private.without_dispatch_modes():
                *outer, (plain, _) = torch_private.wrappers(tensor)
                if not outer:
                    return tensor
                plain = plain.detach()
                for _, axis in reversed(outer):
                    plain = plain if axis is None else plain.select(axis, 0)
                self._samples[id(tensor)] = plain.requires_grad_(needs_gradient(tensor))
                self._originals[id(plain)] = tensor
        return self._samples[id(tensor)]

    def original(self, tensor: Tensor) -> Tensor:
        return self._originals.get(id(tensor), tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = replaced((args, kwargs or {}), Tensor, self.sample)
        return func(*args, **kwargs)


@contextmanager
def on_samples() -> Iterator[Samples]:
    with torch_private.outside_transforms(), Samples() as samples:
        yield samples
