"""The recurrent layers of any model, and the cells that they run."""

from typing import Any

from torch import Tensor, nn

from backthrough import cells
from backthrough.cells.trees import AnyTreeCell
from backthrough.engine.torch_private import recurrent_weight_names, recurrent_weights
from backthrough.errors import InputError
from backthrough.nn.dropin import TORCH_NAMES, blank_cell, torch_name
from backthrough.nn.recurrent import Recurrent

STEPPERS = (nn.RNNCell, nn.GRUCell, nn.LSTMCell, cells.Cell)  # a model calls these once for each step

Layer = Recurrent | nn.RNNBase | nn.RNNCellBase | cells.Cell


def outermost(model: nn.Module, kinds: tuple[type[nn.Module], ...]) -> dict[str, Any]:
    """Find the modules of these kinds by name, without looking inside them."""
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    found: dict[str, Any] = {}
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if isinstance(module, kinds) and module not in inside:
            found[name] = module
            inside.update(module.modules())
    return found


def layers_over_time(model: nn.Module) -> dict[str, Layer]:
    """Find a model's layers over time, and the cells that it steps itself."""
    found = outermost(model, (Recurrent, nn.RNNBase, *STEPPERS))
    return {name: layer for name, layer in found.items() if not isinstance(layer, AnyTreeCell)}


def recurrent_layers(model: nn.Module) -> dict[str, Layer]:
    """Find the same as `layers_over_time`, and refuse a model that has none."""
    layers = layers_over_time(model)
    if not layers:
        raise InputError(
            f"{type(model).__name__} holds no recurrent layer. It needs an RNN, LSTM or GRU of torch.nn, one "
            "of their cells, a layer of backthrough.nn or a backthrough.Cell."
        )
    return layers


def cells_of(layer: Layer) -> list[cells.Cell]:
    """List a cell for each level and direction, in the order of the state. They share the layer's memory."""
    if isinstance(layer, cells.Cell):
        return [layer]
    if isinstance(layer, Recurrent):
        return [cell for cell in layer.cells if isinstance(cell, cells.Cell)]
    if isinstance(layer, nn.RNNCellBase):
        cell = blank_cell(_mode(layer), layer.input_size, layer.hidden_size, layer.bias, 0)
        return [_sharing(cell, {name: getattr(layer, TORCH_NAMES[name]) for name in cell.state_dict()})]
    weights = dict(zip(recurrent_weight_names(layer), recurrent_weights(layer), strict=True))
    found = []
    for index in range(layer.num_layers * (1 + layer.bidirectional)):
        inputs = weights[torch_name("from_x.weight", layer, index)].shape[1]
        cell = blank_cell(layer.mode, inputs, layer.hidden_size, layer.bias, layer.proj_size)
        own = {name: weights[torch_name(name, layer, index)] for name in cell.state_dict()}
        found.append(_sharing(cell, own))
    return found


def _mode(layer: nn.RNNCellBase) -> str:
    if isinstance(layer, nn.RNNCell):
        return f"RNN_{layer.nonlinearity.upper()}"
    return "LSTM" if isinstance(layer, nn.LSTMCell) else "GRU"


def _sharing(cell: cells.Cell, weights: dict[str, Tensor]) -> cells.Cell:
    cell.load_state_dict({name: weight.detach() for name, weight in weights.items()}, assign=True)
    return cell
