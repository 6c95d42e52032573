"""Run the user's own code on copies of its tensors, so that it leaves no trace in the user's program."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from backthrough.engine import torch_private
from backthrough.engine.precision import without_kept_casts
from backthrough.engine.tracing.calls import NOISE, Recording, replaced


@contextmanager
def apart() -> Iterator[None]:
    """Leave whatever the caller has entered, such as inference mode, a checkpoint or a counter of operations."""
    training = torch.is_grad_enabled()
    with (
        torch_private.without_dispatch_modes(),
        without_kept_casts(),
        torch.inference_mode(False),
        torch.set_grad_enabled(training),
        saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch.autograd.set_detect_anomaly(False),  # A made-up case may meet a NaN that the call does not.
        torch.autograd.set_multithreading_enabled(False),  # The caller may be autograd's own thread.
    ):
        yield


@contextmanager
def same_noise(recording: Recording, device: torch.device) -> Iterator[None]:
    """Put back the generators from which the step draws, so that each run of it gets the same numbers."""
    own = {call.kwargs.get("generator") for call in recording.calls if call.name == NOISE}
    states = {generator: generator.get_state() for generator in own if generator is not None}
    gpus = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus, enabled=None in own):
            yield
    finally:
        for generator, state in states.items():
            generator.set_state(state)


class Swapped(TorchFunctionMode):
    """This mode gives the step a copy of each tensor that it reads, so that no hook or `.grad` of the user's is met."""

    def __init__(self, originals: Sequence[Tensor], copies: Sequence[Tensor]) -> None:
        self.copies = dict(zip(map(id, originals), copies, strict=True))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = replaced((args, kwargs or {}), Tensor, lambda t: self.copies.get(id(t), t))
        return func(*args, **kwargs)


def escaped(results: Sequence[Tensor], originals: Sequence[Tensor]) -> set[int]:
    """Find the places of the originals that the results reach, as when one went straight to an `autograd.Function`."""
    edges = {
        get_gradient_edge(t)[:2]: k
        for k, t in enumerate(originals)
        if t.requires_grad and not t.is_inference()
    }
    pending: list[Any] = [(result.grad_fn, result.output_nr) for result in results]
    found, seen = set(), set()
    while pending:
        node, _ = edge = pending.pop()
        if edge in edges:
            found.add(edges[edge])
        elif node is not None and node not in seen:
            seen.add(node)
            pending += node.next_functions
    return found


class InPrecision(torch_private.DispatchMode):
    """This mode computes in one type whatever the step asks for, but draws the noise that the step would get."""

    def __init__(self, dtype: torch.dtype, noise_type: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.dtype, self.noise_type = dtype, noise_type

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = torch.Tag.nondeterministic_seeded in func.tags
        given, options = _converted((args, kwargs or {}), self.noise_type if draws else self.dtype)
        result = func(*given, **options)
        if draws and torch_private.mutates(func):
            return args[0].copy_(result)
        return _converted(result, self.dtype)


def _converted(nested: Any, dtype: torch.dtype) -> Any:
    def counterpart(own: torch.dtype) -> torch.dtype:
        return dtype.to_complex() if own.is_complex else dtype if own.is_floating_point else own

    nested = replaced(nested, torch.dtype, counterpart)
    return replaced(nested, Tensor, lambda each: each.to(counterpart(each.dtype)))
