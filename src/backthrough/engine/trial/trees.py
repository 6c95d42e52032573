"""Make a case for a trial up a DAG: a made-up one, on the call's own inputs."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from backthrough.engine.backend import Kernels, Way
from backthrough.engine.ir.branching import Branching
from backthrough.engine.layout import NONE, Levels
from backthrough.engine.trial.judging import Case
from backthrough.engine.trial.ways import InWays

_INPUTS = 11


def case_up_levels(
    kernels: Kernels[Levels],
    plain: Callable[[Tensor, Levels], Tensor],
    fused: Callable[[Kernels[Levels], Tensor, Levels, Sequence[Tensor]], Tensor],
    levels: Levels,
    x: Tensor,
    tensors: Sequence[Tensor],
) -> Case:
    """`plain` and `fused` give every node's output. Only `fused` is told the tensors that the step reads."""
    ways, depth, width = kernels.rehearsal(levels, torch.is_grad_enabled())
    arity = Branching.of(kernels.program).arity or 3
    dag = _made_up([width, width, *range(depth - 2, 0, -1)], arity, levels.inner_inputs)
    rows = x[np.arange(_INPUTS) % len(x)] if len(x) else x.sum(0).repeat(_INPUTS, 1)

    def run(group: Sequence[Way], values: Sequence[Tensor], copies: Sequence[Tensor]) -> list[Tensor]:
        return [fused(InWays(kernels, group), values[0], dag, copies)]

    return Case(
        [rows],
        tensors,
        tensors,
        lambda values: [plain(values[0], dag)],
        [partial(run, group) for group in ways],
        None,
    )


def _made_up(sizes: list[int], arity: int, inner_inputs: bool) -> Levels:
    """Draw a DAG whose nodes share children, have any number of them, and do not all have an input."""
    rng, bounds = np.random.default_rng(0), np.cumsum([0, *sizes])
    level = np.repeat(np.arange(len(sizes)), sizes)
    counts = np.where(level > 0, arity - np.arange(len(level)) % arity, 0)
    above = np.repeat(level, counts)
    children = rng.integers(np.where(rng.random(len(above)) < 0.7, bounds[above - 1], 0), bounds[above])
    inputs = rng.integers(NONE, _INPUTS, len(level))
    return Levels.checked(
        bounds, counts, children, np.where((level == 0) | inner_inputs, inputs, NONE), _INPUTS
    )
