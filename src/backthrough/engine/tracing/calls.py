"""A recording holds one step as the list of PyTorch calls that it made."""

from collections.abc import Callable, Container, Hashable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Varies(IntEnum):
    NEVER = 0  # It depends on the weights alone.
    WITH_TIME = 1  # It depends on an input or on noise, so it can be had for all steps before the loop.
    WITH_STATE = 2


class Ref(NamedTuple):
    """A Ref stands for a tensor of the recording."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    varies: Varies


Parts = tuple[Ref, Ref]  # These are a complex tensor's real and imaginary parts.


class Call(NamedTuple):
    """A call has a Ref in place of each tensor. One that works in place gives its argument a new Ref."""

    name: (
        str  # It is ATen's, without the underscore of a form in place; or FILL, NOISE, CHECK or "with_slope".
    )
    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    reads: Sequence[Ref]
    results: Sequence[Ref]
    in_place: bool = False
    detached: bool = False  # It ran with gradients off.

    @property
    def is_complex(self) -> bool:
        return any(ref.dtype.is_complex for ref in (*self.reads, *self.results))


FILL = "full"  # The call makes a tensor of one value, from (shape, value).
NOISE = "noise"  # The op fills a tensor in place with random numbers. That tensor is not among the arguments.
CHECK = "require"  # The call assumes that a mask is true, from (mask, reason). Its result stands for nothing.


class Recording(NamedTuple):
    """Two recordings with equal keys compute the same function of their rows and tensors."""

    rows: list[Ref]
    tensors: list[Ref]
    calls: list[Call]
    results: list[Ref]
    key: Hashable
    reads_values: bool  # If so, other values in the tensors might give another recording.
    device: torch.device

    @property
    def refs(self) -> list[Ref]:
        return [*self.rows, *self.tensors, *(ref for call in self.calls for ref in call.results)]


def without_dead(calls: list[Call], results: Sequence[Ref], given: Container[Ref] = ()) -> list[Call]:
    """Keep the calls on which `results` depend, looking no further back than `given`."""
    wanted, live = set(results), []
    for call in reversed(calls):
        if any(ref in wanted and ref not in given for ref in call.results):
            live.append(call)
            wanted.update(call.reads)
    return live[::-1]


def replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Copy nested arguments, with `change` applied to each one of this kind."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)([replaced(item, kind, change) for item in value])
    if isinstance(value, dict):
        return {name: replaced(item, kind, change) for name, item in value.items()}
    return value


def tensors_in(result: Any) -> list[Tensor]:
    if isinstance(result, Tensor):
        return [result]
    return [each for each in result if isinstance(each, Tensor)] if isinstance(result, tuple | list) else []
