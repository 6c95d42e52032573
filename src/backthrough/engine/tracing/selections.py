"""`x[mask]` has a shape that depends on the data. On its way back into `y[mask]`, x's own shape can stand for it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.tracing.calls import replaced
from backthrough.engine.tracing.recorder import Recorder

_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "neg")
_POINTWISE = {
    *_ARITHMETIC,
    "abs",
    "exp",
    "log",
    "sqrt",
    "tanh",
    "sigmoid",
    "relu",
    "clamp",
    "maximum",
    "minimum",
}
_POINTWISE |= {f"{side}{name}" for side in "ri" for name in _ARITHMETIC}
_QUESTIONS = (
    "dtype",
    "device",
    "is_floating_point",
    "is_complex",
)  # The answers to these do not depend on the mask.
REFUSAL = "picks values by a mask, and does more than write them back under the same mask"


class _Picked(NamedTuple):
    mask: Tensor  # It is a copy, which no later change in place can reach.
    axes: int


class Selections:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.known: dict[int, _Picked] = {}  # The recorder keeps each selection alive, and so its id.

    def concern(self, name: str, args: Any, kwargs: Any) -> bool:
        if name == "__getitem__" and self._is_mask(*args):
            return True
        if not self.known or name in _QUESTIONS:
            return False
        return any(id(tensor) in self.known for tensor in _tensors(args, kwargs))

    def call(self, name: str, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = _tensors(args, kwargs)
        picks = [self.known[id(tensor)] for tensor in tensors if id(tensor) in self.known]
        if name == "__getitem__" and not picks:
            # What is not picked becomes a harmless number, from which no gradient comes back.
            x, mask = args
            result, picks = x.masked_fill(~_spread(mask, x), 1), [_Picked(mask.clone(), x.dim())]
        elif (
            name == "__setitem__"
            and len(picks) == 1
            and id(args[2]) in self.known
            and self._is_mask(*args[:2])
        ):
            x, mask, value = args
            self._require_alike(_Picked(mask, x.dim()), *picks)
            if value.dtype is not x.dtype:
                raise Unsupported(REFUSAL)
            x.copy_(torch.where(_spread(mask, x), value, x))
            return None
        elif name.strip("_") in _POINTWISE and len(picks) == len(tensors):
            self._require_alike(*picks)
            result = func(*args, **kwargs)
        else:
            raise Unsupported(REFUSAL)
        self.known[id(result)] = picks[0]
        return result

    def _is_mask(self, x: Tensor, index: Any) -> bool:
        if not (isinstance(index, Tensor) and index.dtype is torch.bool and index.dim()):
            return False
        return self.recorder.varies(index) and index.shape == x.shape[: index.dim()]

    def _require_alike(self, first: _Picked, *others: _Picked) -> None:
        for other in others:
            if (other.mask.shape, other.axes) != (first.mask.shape, first.axes):
                raise Unsupported(REFUSAL)
            self.recorder.require(self.recorder.find(first.mask == other.mask), REFUSAL)


def _spread(mask: Tensor, x: Tensor) -> Tensor:
    return mask[(..., *[None] * (x.dim() - mask.dim()))]


def _tensors(args: Any, kwargs: Any) -> list[Tensor]:
    found: list[Tensor] = []
    replaced((args, kwargs), Tensor, found.append)
    return found
