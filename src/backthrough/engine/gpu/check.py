"""Kernels must pass a trial on the GPU at hand: they must build, agree with the reference loop and beat it."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from torch import Tensor

from backthrough.engine.autograd import run_fused
from backthrough.engine.gpu.sequences import TritonKernels
from backthrough.engine.ir.graph import Program
from backthrough.engine.layout import Layout
from backthrough.engine.reference import replay

TOLERANCE = 1e-4  # of each result's largest value
_ROUNDING = (
    8  # A step that blows rounding errors up may miss by this many times the loop's own miss in float32.
)
_COMPARED = Layout.padded(4, 5, torch.tensor([3, 0, 4, 1, 4], device="cpu"))
_TIMED = Layout.padded(32, 4)

Run = Callable[[Layout, Sequence[Tensor]], Sequence[Tensor]]


def fault(kernels: TritonKernels) -> str:
    """Say what is wrong with the kernels, or return "". Raises `OutOfMemoryError` if the trial has no room."""
    # A new thread is outside whatever the caller has entered, such as inference mode or a checkpoint.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_fault, kernels).result()


def _fault(kernels: TritonKernels) -> str:
    fused, loop = partial(run_fused, kernels), partial(replay, kernels.program)
    try:
        with torch.autograd.set_multithreading_enabled(False):  # The caller may be autograd's own thread.
            return _difference(kernels, fused, loop) or _slowness(kernels, fused, loop)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        return f"they do not build or run ({type(error).__name__}: {str(error).strip()[-300:]})"


def _difference(kernels: TritonKernels, fused: Run, loop: Run) -> str:
    for positive in False, True:
        arguments = _made_up(kernels.program, _COMPARED, kernels.device, positive)
        layouts = _COMPARED, _COMPARED._replace(reverse=True)
        exact = [_trained(loop, layout, [each.double() for each in arguments]) for layout in layouts]
        if all(each.isfinite().all() for results in exact for each in results):
            break
    else:
        return "they cannot be checked, as the step gives NaN or infinity on made-up input"
    for layout, expected in zip(layouts, exact, strict=True):
        rounded = _trained(loop, layout, arguments)
        # The kernels that save nothing are other binaries.
        for found in _trained(fused, layout, arguments), fused(layout, arguments):
            for ours, theirs, truth in zip(found, rounded, expected, strict=False):
                miss, usual = (float((each - truth).abs().max()) for each in (ours, theirs))
                scale = max(float(truth.abs().max()), 1e-2)
                if not miss <= max(TOLERANCE * scale, _ROUNDING * usual):
                    return f"they differ from the reference loop by {miss / scale:.1e} of a result's largest value"
    return ""


def _slowness(kernels: TritonKernels, fused: Run, loop: Run) -> str:
    arguments = _made_up(kernels.program, _TIMED, kernels.device, positive=True)
    ours, theirs = (seconds(partial(_trained, run, _TIMED, arguments)) for run in (fused, loop))
    return f"they take {ours / theirs:.1f} times as long as the reference loop" if ours > theirs else ""


def seconds(train: Callable[[], Sequence[Tensor]]) -> float:
    best = math.inf
    for _ in range(3):
        start = time.perf_counter()
        train()[-1].sum().item()  # Reading a number waits for the GPU.
        best = min(best, time.perf_counter() - start)
    return best


def _made_up(program: Program, layout: Layout, device: torch.device, positive: bool) -> list[Tensor]:
    """Draw arguments, and leave the global generators alone. A step with roots or logarithms needs positive ones."""
    generator, signature = torch.Generator().manual_seed(0), program.signature

    def draw(*shape: int) -> Tensor:
        values = torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu")
        return (0.1 + 0.8 * values if positive else 2 * values - 1).to(device)

    inputs = [draw(*layout.shape, width) for width in signature.inputs]
    if not positive:  # An input may be a flag, such as a reset, that is set wherever it is not zero.
        inputs = [x * (draw(*x.shape) > 0) for x in inputs]
    rows = [draw(layout.batch, width) for width in signature.constants + signature.states]
    return [*inputs, *rows, *(draw(*shape) / math.sqrt(min(shape)) for shape in program.weight_shapes)]


def _trained(run: Run, layout: Layout, arguments: Sequence[Tensor]) -> list[Tensor]:
    """Return the results, and the arguments' gradients for a loss in which no element can stand in for another."""
    leaves = [each.detach().requires_grad_() for each in arguments]
    results = run(layout, leaves)
    terms = [
        y.flatten() * torch.arange(k, k + y.numel(), device=y.device).cos() for k, y in enumerate(results)
    ]
    loss = torch.cat(
        [*terms, 0 * leaves[0].flatten()]
    ).sum()  # The last term makes sure that there is a graph.
    return [*(y.detach() for y in results), *torch.autograd.grad(loss, leaves, materialize_grads=True)]
