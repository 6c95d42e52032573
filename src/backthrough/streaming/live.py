"""A stream, as users hold it."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from backthrough.engine.backend import backend_for
from backthrough.engine.cpu.live import Floats, LiveKernels
from backthrough.engine.ir.graph import Unsupported
from backthrough.errors import InputError
from backthrough.files import write_outputs
from backthrough.streaming.checking import TOLERANCE, Sample, samples
from backthrough.streaming.compiling import Compiled, compiled
from backthrough.streaming.model import Model, Refusal
from backthrough.streaming.outline import outline_of

_FLOAT = np.dtype(np.float32)
_WHOLE = {"bool": torch.bool, "int32": torch.int32, "int64": torch.int64}


def stream(model: Callable[[Tensor], Any], example: Any, time: int = 1) -> "Stream":
    """Turn a model that maps a sequence to a sequence into one that takes a frame.

    Args:
        model: a module or a function of one tensor. It is run as for inference, and its weights are copied.
        example: a whole input, of any length.
        time: the example's axis of time. A frame is the input less that axis.
    """
    return stream_within(TOLERANCE, model, example, time)


def stream_within(tolerance: float, model: Callable[[Tensor], Any], example: Any, time: int) -> "Stream":
    if not callable(model):
        raise InputError(f"The model must be a module or a function, not {type(model).__name__}.")
    weights = model.parameters() if isinstance(model, torch.nn.Module) else ()
    if any(not each.is_cpu or each.dtype not in (torch.float32, torch.complex64) for each in weights):
        raise InputError("A stream computes in float32 on the CPU. Give it model.float().cpu().")
    given = _floats(example, "The example")
    if not (isinstance(time, int) and -given.ndim <= time < given.ndim and given.size):
        raise InputError(
            f"The example must hold at least one step along time={time!r}, but has the shape {given.shape}."
        )
    if isinstance(missing := backend_for("cpu"), str):
        raise InputError(f"Nothing can be streamed, as {missing}.")
    whole = Model(model, torch.tensor(given), time % given.ndim, _type_taken(example))
    try:
        with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
            outline = outline_of(whole)
            step = compiled(whole, outline)
            live = Stream(step, samples(whole, outline.output_number, step, tolerance))
    except Unsupported as cause:
        place, advice = (cause.place, cause.advice) if isinstance(cause, Refusal) else (None, "")
        where = f" ({place})" if place else ""
        raise InputError(f"The model cannot be streamed, as it {cause}{where}. {advice}".strip()) from cause
    live._check()
    return live


class Stream:
    """Call a stream on a frame, or on a block of frames with the axes of the example. `stream` makes one."""

    def __init__(self, step: Compiled, checks: Sequence[Sample]) -> None:
        self._step, self._samples = step, checks
        self._kernels = LiveKernels(step.program, step.weights)
        self.notes: list[str] = []
        """These sentences go into an exported file, to say what its numbers mean."""
        self._begin(step.streams)

    def __call__(self, x: Any) -> Any:
        """Return the output, as a tensor for a tensor and otherwise as an array."""
        if type(x) is np.ndarray and x.dtype is _FLOAT and x.shape == self._frame:
            self._x[...] = x
            self._advance()
            return self._y.copy()
        if isinstance(x, Tensor):
            plain = x.dtype is torch.float32
            return torch.from_numpy(self(x.numpy(force=True) if plain else _floats(x, "A frame")))
        given, (time, output_time) = _floats(x, "A frame"), self._step.times(self._streams)
        if given.shape == self._frame:
            return self(given)
        if given.ndim != len(self._frame) + 1 or given.shape[:time] + given.shape[time + 1 :] != self._frame:
            block = ", ".join(map(str, [*self._frame[:time], "steps", *self._frame[time:]]))
            raise InputError(
                f"A frame has the shape {self._frame} and a block ({block}), not {given.shape}. "
                "For another number of streams, call reset(streams=...)."
            )
        steps = given.shape[time]
        y = self._run(
            np.moveaxis(given, time, 0).reshape(steps, self._streams, self._x.size // self._streams)
        )
        return np.ascontiguousarray(np.moveaxis(y.reshape(steps, *self._y.shape), 0, output_time))

    def reset(self, streams: int | None = None) -> None:
        """Go back to before the first frame, if wanted with another number of independent streams."""
        if streams is None:
            for state in self._states:
                state.fill(0)
        elif not isinstance(streams, int | np.integer) or streams < 1:
            raise InputError(f"streams must be a whole number of at least 1, not {streams!r}.")
        else:
            self._begin(int(streams))

    @property
    def state(self) -> tuple[Tensor, ...]:
        """A copy of the states, each (streams, width). They start as zeros, and can be set."""
        return tuple(torch.tensor(state) for state in self._states)

    @state.setter
    def state(self, states: Sequence[Any]) -> None:
        given = [_floats(each, "A state") for each in states] if isinstance(states, tuple | list) else None
        shapes = [state.shape for state in self._states]
        if given is None or [each.shape for each in given] != shapes:
            found = type(states).__name__ if given is None else [each.shape for each in given]
            raise InputError(f"The state is a tuple of tensors with the shapes {shapes}, not {found}.")
        for state, values in zip(self._states, given, strict=True):
            state[...] = values

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write "name.c" and its header "name.h", or "name.onnx". The file starts from the reset state."""
        write_outputs(self._files(out := Path(path).expanduser()))
        return out

    def _files(self, path: Path) -> dict[Path, bytes]:
        try:
            if path.suffix.lower() == ".c":
                from backthrough.streaming.c.files import c_files

                return c_files(path, self._step, self._streams, self._samples, self.notes)
            if path.suffix.lower() == ".onnx":
                from backthrough.streaming.onnx_file import onnx_file

                step = self._step.with_batch() if self._streams > 1 else self._step
                return {path: onnx_file(step, self._samples, self.notes)}
        except Unsupported as cause:
            raise InputError(f"Nothing was written, as the model {cause}.") from cause
        raise InputError(f"A stream is exported to a file that ends in .c or .onnx, unlike {path}.")

    def __deepcopy__(self, memo: object = None) -> Self:
        """A copy goes on from the same state, by itself."""
        twin = type(self)(self._step, self._samples)
        twin.reset(self._streams)
        twin.state, twin.notes = self.state, list(self.notes)
        return twin

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        states = [state.shape for state in self._states]
        return f"<Stream from frames {self._frame} to {self._y.shape}, with the states {states}>"

    def _begin(self, streams: int) -> None:
        self._streams, (self._frame, output) = streams, self._step.shapes(streams)
        self._x, self._y = np.zeros(self._frame, _FLOAT), np.zeros(output, _FLOAT)
        self._states = [np.zeros((streams, width), _FLOAT) for width in self._step.program.signature.states]
        x, y = (each.reshape(1, streams, -1) for each in (self._x, self._y))
        self._advance = self._kernels.prepared(x, y, self._states)

    def _run(self, x: Floats) -> Floats:
        """Take the steps of x, which is (steps, streams, width) as the result is."""
        y = np.empty((*x.shape[:2], self._y.size // self._streams), _FLOAT)
        if len(x):
            self._kernels.prepared(np.ascontiguousarray(x), y, self._states)()
        return y

    def _check(self) -> None:
        def in_parts(x: Floats) -> Floats:
            return np.concatenate([self._run(part) for part in np.split(x, [1, 2, 5])])

        for sample in self._samples:
            if fault := sample.fault(in_parts):
                raise InputError(
                    f"The model cannot be streamed, as its steps differ from its whole call, {fault}."
                )
            self.reset()


def _type_taken(example: Any) -> torch.dtype:
    dtype = example.dtype if isinstance(example, Tensor) else np.asarray(example).dtype.name
    if "float" in (name := str(dtype).removeprefix("torch.")):
        return torch.float32
    if name not in _WHOLE:
        raise InputError(f"The example holds {name}. Give measurements as floats, and tokens as int64.")
    return _WHOLE[name]


def _floats(given: Any, what: str) -> Floats:
    if isinstance(given, Tensor):
        given = (given.float() if given.is_floating_point() else given).numpy(force=True)
    try:
        values = np.asarray(given)
    except ValueError:
        values = np.array(None)
    if values.dtype.kind not in "fiub":
        raise InputError(
            f"{what} must be one tensor or array of real numbers, not {type(given).__name__} of {values.dtype}."
        )
    values = values.astype(_FLOAT, copy=False).view(_FLOAT)
    return np.where(given.mask, np.nan, values) if np.ma.isMaskedArray(given) else values
