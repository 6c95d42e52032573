"""`explain`: the code that each recurrent layer of a model would run."""

from torch import nn

from backthrough.nn.dropin import explain_layer
from backthrough.nn.inspection import STEPPERS, outermost
from backthrough.nn.recurrent import Recurrent
from backthrough.structure import Recursive


def explain(model: nn.Module) -> str:
    """Say, in a line for each recurrent layer of `model`, which path a call would now take and why."""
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
    return "\n".join(lines) or f"{type(model).__name__} holds no recurrent layer that the kernels could run."
