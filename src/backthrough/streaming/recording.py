"""Record a model's call on a whole sequence, in which each loop along time appears as one step.

Four marks stand around that step. FRAME reads one step of an input, STATE reads a state and names its first value,
SERIES stacks an output, and LAST is a state after the last step. The last two read the pairs (state, new state).
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from backthrough.engine import torch_private
from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.places import Place, raised_at, running_now
from backthrough.engine.reference import Step, instead_of_unroll, unroll
from backthrough.engine.tracing.calls import Recording, Ref, Varies
from backthrough.engine.tracing.record import StandIn, record
from backthrough.engine.tracing.recorder import Recorder
from backthrough.engine.tracing.side_effects import no_side_effects
from backthrough.nn.nested import filled, leaves
from backthrough.streaming.model import MaybeTooShort, Model, Refusal

FRAME, STATE, SERIES, LAST = "frame", "state", "series", "last"
PYTHON_LOOP = (
    "has a Python loop over time whose steps are not all alike, or other calls for another length",
    "Let each step read its own frame and append its output, and then stack those; or use backthrough.scan.",
)

NO_END = 1 << 40  # A slice that starts or ends this far out has no bound there.

_MOST_CALLS = 100_000
_LAYERS = {torch.lstm: None, torch.gru: torch.gru_cell, torch.rnn_tanh: torch.rnn_tanh_cell}
_LAYERS[torch.rnn_relu] = torch.rnn_relu_cell


class Whole(NamedTuple):
    steps: int
    recording: Recording
    tensors: list[Tensor]
    places: dict[int, Place | None]  # These are the user's lines, by the number of the tensor that each made.
    loops: int = 0  # So many Python loops have been rolled up.


def record_whole(model: Model, steps: int) -> Whole:
    tensors, places = list[Tensor](), dict[int, Place | None]()

    def call(x: Tensor) -> list[Tensor]:
        recorder = torch_private.current_dispatch_mode()
        loops, opener = instead_of_unroll(partial(_one_step, recorder)), _Opener(recorder, places)
        with loops, opener, sdpa_kernel(SDPBackend.MATH):  # Spelt out, attention shows its axes.
            return model(x)

    row = StandIn(model.shape(steps), torch.float32, Varies.WITH_STATE)
    try:
        with torch.no_grad():
            recording, _ = record(call, [row], tensors, device=torch.device("cpu"), closed=False)
    except Unsupported as cause:
        raise Refusal(str(cause), getattr(cause, "advice", ""), raised_at(cause)) from cause
    except Exception as error:
        failure = f"fails on an input of shape {row.shape} ({type(error).__name__}: {error})"
        raise MaybeTooShort(failure, "It must take any length, along the axis that `time` names.") from error
    return Whole(steps, recording, tensors, places)


def _one_step(
    recorder: Recorder,
    step: Step,
    xs: Sequence[Tensor],
    states: Sequence[Any],
    lengths: Tensor | None,
    reverse: bool,
    steps: int,
    owner: object,
) -> tuple[list[Tensor], list[Any]]:
    """Stand in for `unroll`."""
    if xs and len(xs[0]) == 1:  # This is a layer that a Python loop calls on one frame.
        with instead_of_unroll(None):
            return unroll(step, xs, states, lengths, reverse)
    if reverse:
        raise Refusal("looks ahead: it runs a layer or a scan backwards")
    if lengths is not None:
        raise Refusal("passes lengths", "A stream has no end, so leave them out.")

    def mark(name: str, like: Tensor, shape: Sequence[int], *reads: Tensor) -> Tensor:
        refs: list[Ref] = list(map(recorder.find, reads))
        made = like.new_empty(shape)
        recorder.add(name, None, refs, recorder.name(made, Varies.WITH_STATE))
        return made

    first = leaves(states, states)
    if not all(isinstance(state, Tensor) for state in first):
        raise Refusal("has a scan whose state is not made of tensors")
    frames = [mark(FRAME, x, x.shape[1:], x) for x in xs]
    old = [mark(STATE, state, state.shape, state) for state in first]
    with no_side_effects(owner or step), instead_of_unroll(None):
        returned, ys = step(frames, filled(states, iter(old)))
    try:
        new = leaves(list(returned), states)
    except ValueError:
        new = [None]
    if [(each.shape, each.dtype) for each in old] != [
        (each.shape, each.dtype) if isinstance(each, Tensor) else None for each in new
    ]:
        raise Refusal("has a scan that changes the form, shape or type of its state")
    pairs = [each for pair in zip(old, new, strict=True) for each in pair]
    last = [mark(LAST, state, state.shape, *pairs) for state in new]
    count = len(xs[0]) if xs else steps
    return [mark(SERIES, y, (count, *y.shape), y, *pairs) for y in ys], filled(states, iter(last))


class _Opener(TorchFunctionMode):
    """This mode spells out the layers that PyTorch runs as one call, and notes the user's line for each tensor."""

    def __init__(self, recorder: Recorder, places: dict[int, Place | None]) -> None:
        self.recorder, self.places = recorder, places

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(self.recorder.calls) > _MOST_CALLS:
            raise Refusal(*PYTHON_LOOP)
        if func in _LAYERS:
            func = partial(_layer, _LAYERS[func])
        elif func is functional.batch_norm:
            func = _batch_norm
        elif func in (Tensor.__getitem__, Tensor.__setitem__):
            args = (args[0], _showing_ends(args[1]), *args[2:])
        result = func(*args, **(kwargs or {}))
        if func in (torch.empty, torch.zeros, torch.ones, torch.full) and not result.is_meta:
            result = (
                result.clone()
            )  # These give a detached view, through which the recorder follows no write.
        if len(self.places) <= self.recorder.count:
            self.places |= dict.fromkeys(range(len(self.places), self.recorder.count + 1), running_now())
        return result


def _showing_ends(index: Any) -> Any:
    """PyTorch skips a slice from 0 that ends past its axis. A stream outlasts any end, so it must see that one."""
    if isinstance(index, slice) and not index.start and index.stop is not None:
        return slice(-NO_END, index.stop, index.step)
    return tuple(map(_showing_ends, index)) if type(index) is tuple else index


def _layer(
    cell: Callable[..., Tensor] | None, x: Tensor, hx: Any, weights: Sequence[Tensor], *options: Any
) -> tuple[Tensor, ...]:
    """Run a layer of `torch.nn`, from the arguments of its operator. An LSTM has no `cell`."""
    if len(options) != 6 or not isinstance(options[0], bool):
        raise Refusal("packs its sequences", "A stream has no end, so leave the lengths out.")
    biased, depth, dropout, training, bidirectional, batch_first = options
    if bidirectional:
        raise Refusal("looks ahead: it has a bidirectional layer")

    def step(own: Sequence[Tensor], xs: Sequence[Tensor], states: Sequence[Tensor]) -> Any:
        if cell:
            return [h := cell(xs[0], states[0], *own)], [h]
        biases = own[2:4] if biased else (None, None)
        sums = functional.linear(xs[0], own[0], biases[0]) + functional.linear(states[0], own[1], biases[1])
        i, f, g, o = sums.chunk(4, -1)
        c = f.sigmoid() * states[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        h = functional.linear(h, own[-1]) if len(own) % 2 else h
        return [h, c], [h]

    x, count, finals = x.transpose(0, 1) if batch_first else x, len(weights) // depth, []
    for level in range(depth):
        own = weights[level * count : (level + 1) * count]
        x = functional.dropout(x, dropout, training) if level else x
        (x,), last = unroll(partial(step, own), [x], [state[level] for state in ([hx] if cell else hx)])
        finals.append(last)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals, strict=True))


def _batch_norm(x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, **options: Any) -> Tensor:
    if options["training"]:
        raise Refusal(
            "looks ahead: its batch norm uses the statistics of the whole input", "Call eval() on it."
        )
    factor = (variance + options["eps"]).rsqrt() * (1 if weight is None else weight)
    shape = [-1] + [1] * (x.dim() - 2)
    y: Tensor = (x - mean.view(shape)) * factor.view(shape)
    return y if bias is None else y + bias.view(shape)
