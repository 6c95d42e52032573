"""Rewrite a call as the calls of a formula in PyTorch, by recording that formula on stand-ins.

So a formula need not know where the batch lies, and its work on weights alone is left to the prologue.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from backthrough.engine import torch_private
from backthrough.engine.precision import without_autocast
from backthrough.engine.tracing.calls import Call, Parts, Ref, Varies, replaced
from backthrough.engine.tracing.record import Lookout
from backthrough.engine.tracing.recorder import Recorder
from backthrough.engine.tracing.rewrites import arithmetic, choices, complex_numbers, layers, matrices
from backthrough.engine.tracing.rewrites.complex_numbers import Pair

REWRITES: dict[str, Callable[..., Any]] = {
    **arithmetic.REWRITES,
    **choices.REWRITES,
    **layers.REWRITES,
    **matrices.REWRITES,
}


def formula_for(call: Call) -> Callable[..., Any] | None:
    if call.is_complex:
        return complex_numbers.formula_for(call.name, call.op, call.in_place)
    if call.name == "div" and call.kwargs.get("rounding_mode") != "floor":
        return None
    return REWRITES.get(call.name)


class Rewriter:
    """A rewriter numbers its tensors from `count` on, so that none is taken for one of the step's own."""

    def __init__(self, count: int, device: torch.device) -> None:
        self.recorder = Recorder(training=False, device=device, closed=True)
        self.recorder.count = count

    def part_of(self, ref: Ref) -> Ref:
        return self.recorder.new_ref(ref.shape, ref.dtype.to_real(), ref.varies)

    def rewrite(
        self, call: Call, formula: Callable[..., Any], pairs: Mapping[Ref, Parts]
    ) -> tuple[list[Call], list[Ref | Parts | None]]:
        """Return the formula's calls, and what stands for each of the call's first results."""
        recorder = self.recorder
        recorder.calls = []

        def stand_in(ref: Ref) -> Tensor | Pair:
            if ref in pairs:
                return Pair(*map(tensor_for, pairs[ref]))
            return tensor_for(ref)

        def tensor_for(ref: Ref) -> Tensor:
            tensor = torch.zeros(ref.shape, dtype=ref.dtype, device=recorder.device)
            # A formula knows a tensor that never changes by its being a parameter.
            tensor = nn.Parameter(tensor, requires_grad=False) if ref.varies is Varies.NEVER else tensor
            recorder.refs[id(tensor)], recorder.kept[id(tensor)] = ref, tensor
            return tensor

        def found(value: Tensor | Pair | None) -> Ref | Parts | None:
            if isinstance(value, Pair):
                return recorder.find(value.real), recorder.find(value.imag)
            return None if value is None else recorder.find(value)

        with torch_private.without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
            args, kwargs = replaced((call.args, call.kwargs), Ref, stand_in)
            lookout = Lookout(recorder, {})
            with without_autocast(), recorder, lookout:
                made = formula(*args, **kwargs)
        return recorder.calls, list(map(found, made if isinstance(made, list) else [made]))
