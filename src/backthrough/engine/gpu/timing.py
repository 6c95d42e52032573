"""A GPU's kernels are used only if they beat the reference loop on that kind of GPU."""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from backthrough.engine.autograd import run_fused
from backthrough.engine.gpu.sequences import TritonKernels
from backthrough.engine.ir.graph import Program
from backthrough.engine.layout import Layout
from backthrough.engine.reference import replay
from backthrough.engine.trial.plain import apart

_TIMED = Layout.padded(32, 4)


def slowness(kernels: TritonKernels) -> str:
    """Say how much slower the kernels train than the loop does, or return "" if they are faster."""
    with apart(), torch.enable_grad():
        arguments = made_up(kernels.program, _TIMED, kernels.device)
        runs = partial(run_fused, kernels), partial(replay, kernels.program)
        ours, theirs = (seconds(partial(_train, run, arguments)) for run in runs)
    return f"they take {ours / theirs:.1f} times as long as the reference loop" if ours > theirs else ""


def seconds(train: Callable[[], Sequence[Tensor]]) -> float:
    best = math.inf
    for _ in range(3):
        start = time.perf_counter()
        train()[-1].sum().item()  # Reading a number waits for the GPU.
        best = min(best, time.perf_counter() - start)
    return best


def made_up(program: Program, layout: Layout, device: torch.device) -> list[Tensor]:
    """Only time is measured, so any values serve."""
    signature = program.signature
    shapes = [(*layout.shape, width) for width in signature.inputs]
    shapes += [(layout.batch, width) for width in signature.constants + signature.states]
    return [
        torch.full(shape, 0.01, dtype=torch.float32, device=device)
        for shape in (*shapes, *program.weight_shapes)
    ]


def _train(run: Callable[..., Sequence[Tensor]], arguments: Sequence[Tensor]) -> Sequence[Tensor]:
    leaves = [each.detach().requires_grad_() for each in arguments]
    # The first term makes sure that there is a graph.
    loss = torch.stack([each.sum() for each in (leaves[0], *run(_TIMED, leaves))]).sum()
    return torch.autograd.grad(loss, leaves, materialize_grads=True)
