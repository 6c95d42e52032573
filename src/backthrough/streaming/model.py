"""A user's model is called as for inference, and left as it was found."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from backthrough.engine import torch_private
from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.places import Place
from backthrough.engine.reference import reference


class Refusal(Unsupported):
    """The model cannot be streamed. The message completes "The model …"."""

    def __init__(self, cause: str, advice: str = "", place: Place | None = None) -> None:
        super().__init__(cause)
        self.advice, self.place = advice, place


class MaybeTooShort(Refusal):
    """A model that delays by slices does this on an input that is shorter than its delay."""


class Model(NamedTuple):
    function: Callable[[Tensor], Any]
    example: Tensor  # Like every input here, it is held as float32.
    time: int
    dtype: torch.dtype  # The function takes this, which is float32 or a type of whole numbers.

    def shape(self, steps: int) -> tuple[int, ...]:
        return (*self.example.shape[: self.time], steps, *self.example.shape[self.time + 1 :])

    def __call__(self, x: Tensor) -> list[Tensor]:
        """Return every tensor of the result, from the plain loops."""
        with torch.no_grad(), reference(), evaluating(self.function):
            return _tensors(self.function(x.to(self.dtype, copy=True)))


def _tensors(result: Any) -> list[Tensor]:
    if isinstance(result, Mapping | tuple | list):
        items = result.values() if isinstance(result, Mapping) else result
        return [tensor for item in items for tensor in _tensors(item)]
    return [result] if isinstance(result, Tensor) else []


@contextmanager
def evaluating(function: object) -> Iterator[None]:
    """Whatever a call leaves in a module, such as its last state, is taken out again."""
    owners = [each for each in _named_by(function) if isinstance(each, nn.Module)]
    modules = [module for owner in owners for module in owner.modules()]
    if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
        raise Refusal(
            "is TorchScript, which hides its layers", "Give the Python module that it was made from."
        )
    spaces = [space for module in modules for space in (vars(module), *torch_private.stores(module))]
    before = list(map(dict, spaces))
    try:
        for owner in owners:
            owner.eval()
        yield
    finally:
        for space, content in zip(spaces, before, strict=True):
            space.clear()
            space.update(content)


def _named_by(function: object) -> list[object]:
    """A function's modules are those that it is bound to, closes over, or names as globals."""
    if isinstance(function, partial):
        return [*_named_by(function.func), *function.args, *function.keywords.values()]
    if isinstance(function, FunctionType):
        cells = gc.get_referents(*function.__closure__ or ())
        return [*cells, *map(function.__globals__.get, function.__code__.co_names)]
    return [getattr(function, "__self__", function)]
