"""`explain`: the code that each recurrent layer and loop of a model runs."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from backthrough.errors import InputError
from backthrough.loops.acceleration import is_accelerated_function, is_converted
from backthrough.loops.records import journal_of
from backthrough.nn.dropin import explain_layer
from backthrough.nn.inspection import STEPPERS, outermost
from backthrough.nn.recurrent import Recurrent
from backthrough.structure import Recursive


def explain(model: Callable[..., Any]) -> str:
    """Say, in a line for each recurrent layer of `model`, which path a call would now take and why.

    An accelerated model or function also gets a line for each loop, which says how it ran in the last call.
    """
    if is_accelerated_function(model):
        return "\n".join(_loop_lines([getattr(model, "__func__", model)])) or "The function has run no loop."
    if not isinstance(model, nn.Module):
        raise InputError(
            f"The model must be a torch.nn.Module or an accelerated function, not {type(model).__name__}."
        )
    lines = []
    for name, layer in outermost(model, (nn.RNNBase, Recurrent, Recursive, *STEPPERS)).items():
        if isinstance(layer, Recurrent | Recursive):
            path = layer.explain()
        elif isinstance(layer, nn.RNNBase):
            path = explain_layer(layer)
        else:
            path = "Plain PyTorch: the model calls this cell itself, one step at a time."
        kind = type(layer).__name__
        lines.append(f"{name} ({kind}): {path}" if name else f"{kind}: {path}")
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    decorated = [each for kind in kinds for each in vars(kind).values() if is_accelerated_function(each)]
    lines += _loop_lines([*filter(is_converted, model.modules()), *decorated])
    return "\n".join(lines) or f"{type(model).__name__} holds no recurrent layer that the kernels could run."


def _loop_lines(owners: Iterable[object]) -> list[str]:
    journals = list(map(journal_of, owners))
    if journals and not any(journal.has_run for journal in journals):
        return ["Its loops are found as they run, so call it once and ask again."]
    return list(dict.fromkeys(line for journal in journals for line in journal.lines()))
