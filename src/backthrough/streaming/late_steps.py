"""Make sure that a Python loop does nothing new at a step that is too late to be recorded."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from backthrough.engine.watching import FlatScan, watch_scans
from backthrough.explanation import explain
from backthrough.loops.acceleration import accelerate
from backthrough.streaming.model import Model, Refusal, evaluating

_LEFT_TO_PYTHON = 8  # `accelerate` may leave so many steps at the ends of a loop to Python.
_FEW = 32  # A loop of no more steps is not over time, or has been recorded beyond them.


class _Changes(BaseException):
    """The capture of a loop lets this through."""


@torch.no_grad()
def check_late_steps(model: Model, loops: int, steps: int) -> None:
    """`accelerate` follows a loop's counter through all its values at once, and ends a run of steps at any change."""
    runs = []

    def skip(scan: FlatScan) -> tuple[list[Tensor], list[Tensor]]:
        if scan.name != "scan":
            runs.append(scan)
            if _FEW < scan.steps < steps - _LEFT_TO_PYTHON:
                raise _Changes(f"has a loop that does something else near step {scan.steps:,} ({scan.name})")
            if scan.steps > _FEW and not scan.in_turn:
                raise _Changes(f"has a loop that uses its counter for more than the next frame ({scan.name})")
        states, ys = scan.step([x[0] for x in scan.xs], scan.states)
        return states, [y.expand(scan.steps, *y.shape).clone() for y in ys]

    with watch_scans(skip), evaluating(model.function), _accelerated(model.function) as fast:
        try:
            fast(torch.zeros(model.shape(steps), dtype=model.dtype))
        except _Changes as change:
            raise Refusal(str(change)) from None
        if sum(scan.steps >= steps - _LEFT_TO_PYTHON for scan in runs) < loops:
            causes = [
                line for line in explain(fast).splitlines() if "Python" in line and "too short" not in line
            ]
            raise Refusal(
                "has a loop over time that backthrough.accelerate does not compile", " ".join(causes)
            )


@contextmanager
def _accelerated(function: Callable[[Tensor], Any]) -> Iterator[Callable[[Tensor], Any]]:
    classes = {each: type(each) for each in function.modules()} if isinstance(function, nn.Module) else {}
    try:
        with warnings.catch_warnings(action="ignore"):
            fast = accelerate(function)
        yield fast
    finally:
        for module, kind in classes.items():
            module.__class__ = kind
