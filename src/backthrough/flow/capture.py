"""Run a model once, and keep what each of its recurrent layers was given and gave back."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from backthrough.cells import Cell
from backthrough.engine.reference import reference
from backthrough.engine.watching import FlatScan, watch_scans
from backthrough.errors import InputError
from backthrough.flow.calls import Call, as_leaf, describe
from backthrough.flow.scans import can_follow, run_scan
from backthrough.nn.dropin import GRU, LSTM, RNN
from backthrough.nn.inspection import STEPPERS, Layer, cells_of, layers_over_time, recurrent_layers
from backthrough.nn.recurrent import Recurrent
from backthrough.nn.stack import Sequences

_Sequence = Tensor | PackedSequence


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Evaluate with gradients on and in full precision. Modes and random state are put back afterwards."""
    modes = {module: module.training for module in model.modules()}
    gpus = {weight.device for weight in model.parameters() if weight.is_cuda}
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(_full_precision())
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # The fused forms have no second derivative.
        stack.enter_context(torch.random.fork_rng(gpus, device_type="cuda"))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        try:
            model.eval()
            yield
        finally:
            for module, training in modes.items():
                module.training = training


@contextmanager
def _full_precision() -> Iterator[None]:
    """Turn off TF32, which is cuDNN's default, and bfloat16 products. Their errors would fail the replay."""
    backends: Any = torch.backends
    cudnn, onednn = backends.cudnn, backends.mkldnn
    switches = [cudnn.rnn, cudnn.conv, backends.cuda.matmul, onednn.rnn, onednn.matmul]
    with ExitStack() as stack:
        for switch in switches:
            stack.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        # The older switch must agree with the newer ones. It cannot be read once a program has mixed them.
        with suppress(RuntimeError):
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield


def capture(model: nn.Module, inputs: Sequence[Any]) -> tuple[Any, list[Call]]:
    """Return the model's output, and the calls of its recurrent layers in the order in which they ran."""
    calls: list[Call] = []
    layers = layers_over_time(model)
    inside: list[list[str]] = []  # While a scan runs, this holds the layers that its step has called.

    def follow(given: FlatScan) -> tuple[list[Any], list[Tensor]] | None:
        if not can_follow(given):
            return None
        taken = {*layers, *(call.name for call in calls)}
        name = next(name for n in count(1) if (name := f"{given.name}#{n}".removesuffix("#1")) not in taken)
        inside.append([])
        with watch_scans(None), reference():  # Whatever a step calls is part of that step.
            scan, results = run_scan(name, given)
        scan.layers = inside.pop()
        calls.extend(scan.cuts)
        return results

    with ExitStack() as hooks:
        hooks.enter_context(watch_scans(follow))
        for name, layer in layers.items():
            record = _recorder(name, layer, calls, inside)
            hooks.enter_context(layer.register_forward_hook(record, with_kwargs=True))
            if isinstance(layer, Recurrent) and not layer.bidirectional:
                hooks.enter_context(_steps_as_calls(layer))
        output = model(*(x.clone() if isinstance(x, Tensor) and x.is_inference() else x for x in inputs))
    if not calls:
        raise InputError(
            f"The model never called its recurrent layers ({', '.join(recurrent_layers(model))}) on these "
            "inputs. A layer is seen when it is called as `layer(x)`, and not as `layer.forward(x)`."
        )
    return output, calls


@contextmanager
def _steps_as_calls(layer: Recurrent) -> Iterator[None]:
    """`layer.step` runs no hooks, so for now it calls the layer on a sequence of one step."""

    def step(x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        time = 1 if layer.batch_first and x.dim() == 2 else 0
        output, state = layer(x.unsqueeze(time), state)
        return output.squeeze(time), state

    vars(layer)["step"] = step
    try:
        yield
    finally:
        del vars(layer)["step"]


def _recorder(name: str, layer: Layer, calls: list[Call], inside: list[list[str]]) -> Callable[..., Any]:
    """Make the forward hook that adds each call of `layer` to `calls`."""
    cells: list[Cell] = []

    def record(module: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
        nonlocal cells
        if module is not layer:  # A copy of a cell takes the hook along.
            return None
        if inside:
            inside[-1].append(name)
            return None
        own = cells_of(layer)
        if not (cells and all(map(_same_weights, cells, own))):
            cells = [deepcopy(cell).to("cpu", torch.float64).requires_grad_(False) for cell in own]
        cut = _cut_step if isinstance(layer, STEPPERS) else _cut_sequence
        call, result = cut(name, layer, cells, args, kwargs, result)
        calls.append(call)
        return result

    return record


def _same_weights(copied: Cell, cell: Cell) -> bool:
    pairs = zip(copied.state_dict().values(), cell.state_dict().values(), strict=True)
    return all(torch.equal(theirs, ours.to(theirs)) for theirs, ours in pairs)


def _cut_sequence(
    name: str, layer: Any, cells: list[Cell], args: Any, kwargs: Any, result: Any
) -> tuple[Call, Any]:
    names = (
        ("x", "state", "resets")
        if isinstance(layer, RNN | LSTM | GRU)
        else ("x", "state", "lengths", "resets")
    )
    given = dict(zip(names, args, strict=False)) | kwargs
    x, state = given.get("x", given.get("input")), given.get("state", given.get("hx"))
    output, final = result if isinstance(result, tuple) and len(result) == 2 else (None, None)
    if not (isinstance(x, _Sequence) and isinstance(output, _Sequence) and isinstance(final, Tensor | tuple)):
        raise InputError(
            f"{describe(name)} does not take a sequence and return (output, state), so it cannot be replayed."
        )
    sequence = _time_major(x, layer.batch_first).clone()
    lengths = pad_packed_sequence(x)[1] if isinstance(x, PackedSequence) else given.get("lengths")
    lengths = torch.as_tensor([len(sequence)] * sequence.shape[1] if lengths is None else lengths)
    if not lengths.any():
        raise InputError(f"{describe(name)} was given no steps to measure.")
    lengths, resets = lengths.reshape(-1).to("cpu", torch.int64, copy=True), None
    if given.get("resets") is not None:
        by_direction = Sequences(x, layer.batch_first).resets(given["resets"], lengths)
        resets = torch.cat([flags for (flags,) in by_direction], -1).cpu() != 0
    last = as_leaf(_side_by_side(final, len(cells)))
    call = Call(
        name=name,
        cells=cells,
        directions=1 + layer.bidirectional,
        x=sequence,
        initial=torch.zeros_like(last) if state is None else _side_by_side(state, len(cells)),
        lengths=lengths,
        resets=resets,
        output=as_leaf(_time_major(output, layer.batch_first)),
        final=last,
    )
    return call, (_output_like(output, call.output, layer.batch_first), _states_like(final, last))


def _cut_step(
    name: str, layer: Any, cells: list[Cell], args: Any, kwargs: Any, result: Any
) -> tuple[Call, Any]:
    """A cell's call counts as a sequence of one step."""
    arguments: list[Any] = [*args, *kwargs.values()]
    x, *given = arguments
    states = [part for state in given if state is not None for part in _as_list(state)]
    if not (isinstance(x, Tensor) and isinstance(result, Tensor | tuple | list)):
        raise InputError(
            f"{describe(name)} does not take an input and return a state, so it cannot be replayed."
        )
    last = as_leaf(_side_by_side(result, 1))
    call = Call(
        name=name,
        cells=cells,
        directions=1,
        x=x.reshape(1, -1, x.shape[-1]).clone(),
        initial=_side_by_side(states, 1) if states else torch.zeros_like(last),
        lengths=torch.ones(last.shape[1], dtype=torch.int64),
        output=as_leaf(last[..., : cells[0].state_sizes[0]]),
        final=last,
    )
    return call, _states_like(result, last)


def _as_list(state: Any) -> list[Tensor]:
    return [state] if isinstance(state, Tensor) else list(state)


def _time_major(sequence: _Sequence, batch_first: bool) -> Tensor:
    if isinstance(sequence, PackedSequence):
        return pad_packed_sequence(sequence)[0]
    if sequence.dim() == 2:
        return sequence[:, None]
    return sequence.transpose(0, 1) if batch_first else sequence


def _output_like(original: _Sequence, output: Tensor, batch_first: bool) -> _Sequence:
    """Undo `_time_major`, into a copy, as the model may go on in place."""
    if isinstance(original, PackedSequence):
        lengths = pad_packed_sequence(original)[1]
        if original.sorted_indices is not None:
            output, lengths = output[:, original.sorted_indices], lengths[original.sorted_indices.cpu()]
        return original._replace(data=pack_padded_sequence(output, lengths).data)
    if original.dim() == 2:
        return output[:, 0].clone()
    return (output.transpose(0, 1) if batch_first else output).clone()


def _side_by_side(state: Any, cells: int) -> Tensor:
    joined = torch.cat(_as_list(state), -1)
    return joined.reshape(cells, -1, joined.shape[-1])


def _states_like(original: Any, joined: Tensor) -> Any:
    """Undo `_side_by_side`, into copies."""
    states = _as_list(original)
    parts = zip(joined.split([state.shape[-1] for state in states], -1), states, strict=True)
    copies = [part.reshape(state.shape).clone(memory_format=torch.contiguous_format) for part, state in parts]
    return copies[0] if isinstance(original, Tensor) else tuple(copies)
