"""`check_cell`: does a cell compile, and do its kernels agree with its own code?"""

import copy
from typing import Any

import torch
from torch import Tensor

from backthrough.cells import Cell
from backthrough.engine.reference import reference
from backthrough.engine.trial.judging import TOLERANCE
from backthrough.errors import InputError
from backthrough.nn.recurrent import Recurrent

_LENGTHS = (6, 3, 0, 6, 1, 5, 2)


def check_cell(
    cell: str | type[Cell], input_size: int = 7, hidden_size: int = 33, **cell_options: Any
) -> None:
    """Compare a cell's fused outputs and gradients with the reference loop's in float64.

    Raises `InputError` with the cause if the cell does not run, does not compile or disagrees.
    """
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        try:
            layer = Recurrent(cell, input_size, hidden_size, bidirectional=True, **cell_options).float()
            x = torch.randn(max(_LENGTHS), len(_LENGTHS), input_size)
            states = [torch.randn(2, len(_LENGTHS), width) / 2 for width in layer.cells[0].state_sizes]
            drawn = torch.get_rng_state()
            with reference():
                exact = _results(
                    copy.deepcopy(layer).double(), x.double(), [state.double() for state in states]
                )
            if not torch.equal(torch.get_rng_state(), drawn):  # The same seed gives other noise in float64.
                torch.set_rng_state(drawn)
                with reference():
                    exact = _results(layer, x.float(), [state.float() for state in states])
                torch.set_rng_state(drawn)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The cell does not run: {type(error).__name__}: {error}") from error
        if layer.explain().startswith("Fused"):
            fused = _results(layer, x.float(), [state.float() for state in states])
        if not (explanation := layer.explain()).startswith("Fused"):  # The call may have failed its trial.
            raise InputError(f"The cell runs, but does not compile. {explanation}")
    for name, expected in exact.items():
        if not expected.isfinite().all():
            raise InputError(
                f"The cell's own code gives NaN or infinity in the {name}, on standard normal input."
            )
        _check_close(name, fused[name], expected)


def _check_close(name: str, fused: Tensor, expected: Tensor) -> None:
    miss, scale = float((fused - expected).abs().max()), float(expected.abs().max())
    if not miss <= TOLERANCE * max(scale, 1e-2):
        raise InputError(f"The fused {name} is off by {miss:.1e}, where the largest value is {scale:.1e}.")


def _results(layer: Recurrent, x: Tensor, states: list[Tensor]) -> dict[str, Tensor]:
    names = layer.cells[0].states
    sources = {"the input": x} | {
        f"the first {name}": state for name, state in zip(names, states, strict=True)
    }
    sources = {name: tensor.requires_grad_() for name, tensor in sources.items()}
    sources |= {name.removeprefix("cells."): p for name, p in layer.named_parameters() if p.requires_grad}
    output, last = layer(x, states, _LENGTHS)
    results = {"output": output}
    results |= {f"last {name}": s for name, s in zip(names, last if len(names) > 1 else [last], strict=True)}
    return _with_gradients(results, sources)


def _with_gradients(results: dict[str, Tensor], sources: dict[str, Tensor]) -> dict[str, Tensor]:
    # Unequal weights, so that no element can stand in for another.
    loss = torch.stack([(y.flatten() * torch.arange(y.numel()).cos()).sum() for y in results.values()]).sum()
    if sources and loss.requires_grad:
        gradients = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
        results |= {f"gradient of {name}": d for name, d in zip(sources, gradients, strict=True)}
    return {name: tensor.detach() for name, tensor in results.items()}
