"""A run keeps no code, so it keeps what each of the user's cells computed on a fixed case, to know the cell again."""

import warnings
from typing import Any

import numpy as np
import torch

from backthrough.engine.reference import reference
from backthrough.errors import InputError
from backthrough.nn import Recurrent
from backthrough.runs.checksums import code_checksum
from backthrough.structure import ChildSumCell, Recursive, TreeCell, from_terms

_INPUTS, _UNITS = 8, 16


@torch.no_grad()
def fixed_outputs(cell: Any) -> list[float]:
    """Run a cell with made-up weights and inputs. The list is empty if it does not run at these sizes."""
    rng = np.random.RandomState(0)  # This generator's numbers are the same in every version of NumPy.
    x, on_trees = (
        torch.from_numpy(rng.normal(0, 2, (7, 2, _INPUTS))).float(),
        issubclass(cell, TreeCell | ChildSumCell),
    )
    try:
        with torch.random.fork_rng(devices=[]), reference():
            torch.default_generator.manual_seed(0)
            layer: Any = (Recursive if on_trees else Recurrent)(cell, _INPUTS, _UNITS).eval()
            for _, weight in sorted(layer.state_dict(keep_vars=True).items()):
                if weight.is_floating_point():  # A buffer may be a variance, so it stays positive.
                    weight.copy_(torch.as_tensor(rng.uniform(-0.4 * weight.requires_grad, 0.4, weight.shape)))
            outputs = (
                layer(from_terms(["f(g(a,b),h(c,i(d)))"]), x.flatten(0, 1)[:8])
                if on_trees
                else layer(x)[0][-1]
            )
    except Exception:  # The cell is the user's code.
        return []
    return outputs.flatten().tolist() if outputs.isfinite().all() else []


def check_same_cell(name: str, cell: Any, checksum: str, outputs: list[float]) -> None:
    """Refuse a cell that computes something else than the one whose weights are stored."""
    if not outputs:
        if code_checksum(cell) != checksum:
            warnings.warn(f"The code of {name} has changed since it was trained.", stacklevel=3)
    elif len(now := fixed_outputs(cell)) != len(outputs) or not np.allclose(now, outputs, 1e-3, 1e-4):
        raise InputError(
            f"{name} no longer computes what it did in training, so the stored weights would give wrong answers. "
            "Name the cell's code as it was then, or compare again."
        )
