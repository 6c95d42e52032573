"""Learn, without running any operation, that a step would be recorded as it was before.

While a step is recorded, a script lists the PyTorch functions that its Python code calls, and their answers. Later the
code runs again on empty tensors, and the script answers each call. If the code makes exactly the same calls and
nothing reaches ATen, the recording stands. In any doubt the step is recorded anew.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    EllipsisType,
    MethodDescriptorType,
    MethodWrapperType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from backthrough.engine import torch_private
from backthrough.engine.tracing.calls import Recording, replaced, tensors_in
from backthrough.engine.tracing.recorder import Recorder

_LITERALS = {bool, int, float, str, NoneType, EllipsisType, torch.Size, torch.dtype, torch.device}
_COMPILED = (BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, WrapperDescriptorType)
_PYTORCHS_OWN = ("torch._tensor", "torch.functional", "torch.nn.functional")
# The answers to these follow from the shapes and types of the step's arguments, and not from any value.
_QUESTIONS = {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "is_floating_point", "device"}


class _Departure(BaseException):
    """The step has done what its script does not hold. No `except Exception` in the step can swallow this."""


class _Line(NamedTuple):
    cue: object
    form: Any  # It is `Tensor`, or the sequence that holds the tensors, or None for a question.
    answer: Any  # These are the tensors' numbers, unless the line is a question.


class Script(NamedTuple):
    opening: list[Any]
    lines: list[_Line]
    ending: object
    rows: int
    made: list[ref[Tensor]]
    strangers: list[int]
    recording: Recording

    def keeps_tensors(self) -> bool:
        """A step that keeps what it makes, as in `functools.cache`, must not be handed empty tensors."""
        return any(tensor() is not None for tensor in self.made)


def _setting(device_type: str) -> object:
    """These change what a call does, though they are not among its arguments."""
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled(device_type),
        torch_private.dispatch_modes(),
    )


class _Cast(TorchFunctionMode):
    """Both the writer and the reader of a script number tensors as they appear, and so describe a call alike."""

    def __init__(self, rows: Sequence[Tensor], device: torch.device) -> None:
        self.tensors = list(rows)
        self.numbers = {id(row): number for number, row in enumerate(rows)}
        self.device_type, self.departed = device.type, False

    def opening(self, tensors: list[Tensor]) -> list[Any]:
        """A script does not look inside PyTorch's Python functions, so those that they call must not be patched."""
        described = self.cue(tensors)
        return [described, *vars(torch).values(), *vars(nn.functional).values(), *vars(Tensor).values()]

    def add(self, tensor: Tensor) -> None:
        self.numbers[id(tensor)] = len(self.tensors)
        self.tensors.append(tensor)

    def call_cue(self, func: Any, args: Any, kwargs: Any) -> object:
        options = self.cue([*kwargs.items()]) if kwargs else None
        return func, _setting(self.device_type), options, *map(self.cue, args)

    def cue(self, value: Any) -> object:
        if (number := self.numbers.get(id(value))) is not None:
            return number
        kind = type(value)
        if kind in _LITERALS:
            return repr(value)  # As text, 1 differs from 1.0 and True, and NaN equals itself.
        if kind is Tensor or kind is nn.Parameter:
            self.add(value)
            return (
                value.shape,
                value.stride(),
                value.dtype,
                value.device,
                value.requires_grad,
                value.is_inference(),
            )
        if kind is tuple or kind is list:
            return kind, *map(self.cue, value)
        if kind is slice:
            return kind, *map(self.cue, (value.start, value.stop, value.step))
        if kind is np.float64:
            return kind, value.hex()
        raise _Departure


class Writer(_Cast):
    """This mode lies above the recorder's, and writes the script of the run that is being recorded."""

    def __init__(self, recorder: Recorder, rows: Sequence[Tensor], tensors: list[Tensor]) -> None:
        super().__init__(rows, recorder.device)
        self.recorder, self.rows, self.calls_seen = recorder, len(rows), 0
        self.made: list[ref[Tensor]] = []
        self.lines: list[_Line] = []
        self.start = self._unless_departed(self.opening, tensors)

    def _unless_departed(self, describe: Callable[..., Any], *arguments: Any) -> Any:
        if not self.departed:
            with suppress(_Departure, RuntimeError):  # A sparse tensor has no strides.
                return describe(*arguments)
        self.departed = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        cue = self._unless_departed(self._checked_cue, func, args, kwargs)
        made_before = len(self.recorder.made)
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except BaseException:
            self.departed = True  # The step may catch the error, which a script cannot raise.
            raise
        self.lines.append(self._unless_departed(self._line, cue, func, result, made_before))
        self.calls_seen = len(self.recorder.calls)
        return result

    def _checked_cue(self, func: Any, args: Any, kwargs: Any) -> object:
        home = getattr(func, "__globals__", {}).get("__name__")
        if not (type(func) in _COMPILED or home in _PYTORCHS_OWN):
            raise _Departure
        if len(self.recorder.calls) > self.calls_seen:  # Something has called ATen behind this mode's back.
            raise _Departure
        replaced((args, kwargs), Tensor, self._refuse_fixed_integers)
        return self.call_cue(func, args, kwargs)

    def _refuse_fixed_integers(self, tensor: Tensor) -> None:
        """A function may read these straight from memory, as `tensor_split` does."""
        whole = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)
        if whole and not self.recorder.varies(tensor):
            raise _Departure

    def _line(self, cue: object, func: Any, result: Any, made_before: int) -> _Line:
        if (func.__self__ if func.__name__ == "__get__" else func).__name__ in _QUESTIONS:
            return _Line(cue, None, result)
        results = tensors_in(result)
        if not results or (results[0] is not result and len(results) < len(result)):
            raise _Departure
        made = set(map(id, self.recorder.made[made_before:]))
        for tensor in results:
            if id(tensor) in made and id(tensor) not in self.numbers:
                self.add(tensor)
                self.made.append(ref(tensor))
            elif id(tensor) not in self.numbers or func.__name__ == "__get__":
                raise _Departure
        return _Line(
            cue,
            Tensor if isinstance(result, Tensor) else type(result),
            [self.numbers[id(tensor)] for tensor in results],
        )

    def script(self, returned: Sequence[Tensor], recording: Recording) -> Script | None:
        """Return None if the recording depends on anything that the script would not check."""
        recorder = self.recorder
        ending = self._unless_departed(self.cue, list(returned))
        if self.departed or recorder.has_read_values or len(recorder.calls) > self.calls_seen:
            return None
        if any(id(t) not in self.numbers for t in recorder.strangers) or any(
            map(Tensor.is_inference, self.tensors)
        ):
            return None
        strangers = [self.numbers[id(tensor)] for tensor in recorder.strangers]
        return Script(self.start, self.lines, ending, self.rows, self.made, strangers, recording)


class _Reader(_Cast):
    def __init__(self, script: Script, device: torch.device) -> None:
        # With gradients, a custom autograd.Function cannot return one of these as it is, and so cannot pass unseen.
        blanks = torch.empty(
            script.rows + len(script.made), 0, requires_grad=torch.is_grad_enabled()
        ).unbind()
        super().__init__(blanks[: script.rows], device)
        self.lines, self.blanks = iter(script.lines), iter(blanks[script.rows :])

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, self.departed = self.departed, True  # It stays set if anything below raises.
        line = next(self.lines, None)
        if before or line is None or line.cue != self.call_cue(func, args, kwargs):
            raise _Departure
        self.departed = False
        if line.form is None:
            return line.answer
        for number in line.answer:
            if number == len(self.tensors):
                self.add(next(self.blanks))
        if line.form is Tensor:
            return self.tensors[line.answer[0]]
        return line.form([self.tensors[number] for number in line.answer])


class _Tripwire(torch_private.DispatchMode):
    def __init__(self, reader: _Reader) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.reader = reader

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.reader.departed = True
        raise _Departure


def follows(
    script: Script, function: Callable[..., Sequence[Tensor]], tensors: list[Tensor], device: torch.device
) -> bool:
    """Say whether `function` keeps to the script. If so, `tensors` gets the others that it reads."""
    training = torch.is_grad_enabled()
    with suppress(_Departure, Exception), torch.inference_mode(False), torch.set_grad_enabled(training):
        reader = _Reader(script, device)
        if reader.opening(tensors) != script.opening:
            return False
        with _Tripwire(reader), reader:
            returned = function(*reader.tensors[: script.rows])
        if (
            not reader.departed
            and next(reader.lines, None) is None
            and reader.cue(list(returned)) == script.ending
        ):
            tensors += [reader.tensors[number] for number in script.strangers]
            return True
    return False
