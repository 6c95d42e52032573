"""Decide what becomes of each PyTorch function that a symbolic step calls."""

from collections.abc import Callable
from functools import lru_cache, partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backthrough.loops.symbolic import indexing, spellings
from backthrough.loops.symbolic.audit import Audit, is_trusted
from backthrough.loops.symbolic.custom import CustomCall
from backthrough.loops.symbolic.entries import called, decoded, encoded
from backthrough.loops.symbolic.numbers import Varying, is_steady, values_of
from backthrough.loops.symbolic.slots import check_type, selects_by_mask
from backthrough.loops.symbolic.stops import ForThisData, Refusal
from backthrough.loops.symbolic.tape import Tape, Test, Write, into_python, users_line

# A step's form fixes the answers to the first of these, and its shapes to the second.
_KINDS = {
    "dtype",
    "device",
    "dim",
    "ndim",
    "ndimension",
    "is_floating_point",
    "is_complex",
    "is_cuda",
    "is_cpu",
}
_KINDS |= {"layout", "is_sparse", "is_nested", "element_size", "_set_grad_enabled"}
_SIZES = {"shape", "size", "numel", "nelement", "__len__"}
_VIEWS = {"T", "mT", "H", "mH", "real", "imag"}
# These may be asked of a tensor that is the same at every step, and the facts only of one from outside.
_VALUES = {"item", "tolist", "__int__", "__float__", "__index__", "equal", "allclose", "is_nonzero"}
_FACTS = {"requires_grad", "is_leaf", "is_contiguous", "stride", "is_inference"}
# These work without an ATen operator, so nothing would show what they do.
_HIDDEN = {"detach_", "requires_grad_", "retain_grad", "register_hook", "register_post_accumulate_grad_hook"}
_HIDDEN |= {
    "__set__",
    "__delete__",
    "backward",
    "grad",
    "apply_",
    "map_",
    "map2_",
    "share_memory_",
    "as_subclass",
}
_ARITHMETIC = {
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "true_divide",
    "truediv",
    "pow",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
}
_ARITHMETIC |= {"ne", "iadd", "isub", "imul", "idiv", "radd", "rmul", "rdiv", "rtruediv", "rpow"}

Handler = Callable[[Tape, Any, Any, dict[str, Any]], Any]


class Calls(TorchFunctionMode):
    def __init__(self, tape: Tape, audit: Audit) -> None:
        self.tape, self.audit = tape, audit
        self.custom: CustomCall | None = None  # This one is running.
        self.customs: list[CustomCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.audit.paused:
            return func(*args, **(kwargs or {}))
        return self.audit.unwatched(self._call, func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        handler = _handler(func)
        if self.custom and handler not in (_kind, _size, _hidden):
            return self.custom.within(func, args, kwargs)
        return handler(self.tape, func, args, kwargs)

    def custom_function(self, frame: FrameType, returned: bool, result: Any) -> None:
        """The audit tells of each call of `autograd.Function.apply`, which no mode sees."""
        if not returned:
            self.custom = self.custom or CustomCall(self.tape, frame)
        elif self.custom and frame is self.custom.frame:
            call, self.custom = self.custom, None
            call.returned(result)
            self.customs.append(call)

    def log_backward_halves(self) -> None:
        for call in self.customs:
            if not isinstance(call.result, Tensor):
                self.tape.reads_values = True
            elif call.result.grad_fn:
                self.custom, backward = call, call.backward()
                with self:
                    self.audit.call(backward, None)


@lru_cache(4096)
def _handler(func: Any) -> Handler:
    name = func.__name__
    if is_attribute := name == "__get__":
        name = func.__self__.__name__
    if name in _KINDS or name in _SIZES:
        return _kind if name in _KINDS else _size
    if name in _VALUES or name in _FACTS:
        return partial(_question, name)
    if is_attribute and name not in _VIEWS:
        return _data if name == "data" else _hidden
    if name in _HIDDEN or not is_trusted(getattr(func, "__globals__", {}).get("__name__", "torch")):
        return _hidden
    if func in spellings.LAYERS:
        return _layer
    return _arithmetic if name.strip("_") in _ARITHMETIC else _SPECIAL.get(name, Tape.enter)


def _kind(tape: Tape, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _size(tape: Tape, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if tape.growing or tape.selections or tape.picked:
        tape.check_sizes(slots := [tape.numbers.get(id(tensor), -1) for tensor in (*args, *kwargs.values())])
        if not tape.picked.isdisjoint(slots):
            raise selects_by_mask()
    return func(*args, **kwargs)


def _hidden(tape: Tape, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = func.__name__
    what = (
        f"uses .{func.__self__.__name__} of a tensor" if name in ("__get__", "__set__") else f"calls {name}"
    )
    raise Refusal(f"{what}, which must happen at every step", "Move that out of the loop.")


def _question(name: str, tape: Tape, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    reads: list[int] = []
    arguments, options = encoded(args, tape.slot, reads), encoded(kwargs.items(), tape.slot, reads)
    if not tape.varying.isdisjoint(reads) or (name in _FACTS and reads[0] not in tape.outside):
        raise into_python(name)
    if name not in _FACTS:
        tape.asked.update(reads)
    return called(func, arguments, options, tape.values)


def _data(tape: Tape, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return tape.enter(Tensor.detach, args)


def _all_true(tape: Tape, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """This is how a distribution checks its arguments. The kernels make that check at every step."""
    if not tape.enter(func, args):
        raise ForThisData("gives a distribution a value outside its range")
    return True


def _arithmetic(tape: Tape, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A tensor with no axes acts here as a Python number does, if it has the result's type."""
    if len(args) == 2 and (type(args[0]) is Varying or type(args[1]) is Varying):
        number, other = args if type(args[0]) is Varying else args[::-1]
        if isinstance(other, Tensor) and not is_steady(number):
            values = values_of(number)
            if (dtype := torch.result_type(other, values[0])) in (torch.float32, torch.float64, torch.int64):
                series = torch.tensor(values, dtype=dtype, device=other.device)
                row = tape.input(series[0], lambda _, steps: series[:steps])
                args = [row if each is number else each for each in args]
    return tape.enter(func, args, kwargs)


def _get_item(tape: Tape, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, index = args
    if indexing.is_by_step(index) and tape.slot(tensor) not in tape.varying:
        rows, rest = indexing.split(tensor, index, tape.run)
        row = tape.rows(tensor, rows)
        if tape.training != torch.is_grad_enabled():
            row = tape.enter(Tensor.detach, (row,))
        return tape.enter(func, (row, rest)) if rest else row
    if _is_mask_of(index, tensor) and tape.slot(index) in tape.varying:
        mask, whole = tape.result(index), tape.result(tensor)
        selection = tape.values[whole].detach()[tape.values[mask]]
        tape.selections[tape.add(selection, True)] = mask, whole, len(tape.entries)
        return selection
    return tape.enter(func, args)


def _set_item(tape: Tape, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    tensor, index, value = args
    if _is_mask_of(index, tensor):
        mask, whole, entries = tape.selections.get(tape.numbers.get(id(value), -1), (None, 0, 0))
        if mask == tape.slot(index) and entries == len(tape.entries) and value.dtype is tensor.dtype:
            func, args = spellings.copy_where, (tensor, index, tape.values[whole])
        elif type(value) in (int, float, bool):
            func = Tensor.masked_fill_
    elif indexing.is_by_step(index) and id(tensor) in tape.lasting:
        return _write(tape, tensor, index, value)
    tape.enter(func, args)


def _write(tape: Tape, buffer: Tensor, index: Any, value: Any) -> None:
    check_type(buffer)
    rows, rest = indexing.split(buffer, index, tape.run)
    rest = tuple(decoded(encoded(rest, _no_tensors, []), ()))
    apart = type(rows.places) is range and abs(rows.places.step) >= (rows.window or 1)
    if not isinstance(value, Tensor) or not apart or any(type(part) in (list, tuple, bool) for part in rest):
        raise Refusal("writes into a buffer in a way that is not one new row of tensors at each step")
    if tape.training != torch.is_grad_enabled():
        raise Refusal("writes into a buffer with gradients switched off", "Write a detached value instead.")
    shape = tuple(rows.first(buffer.detach())[rest].shape)
    row = tape.enter(spellings.as_written, (value, shape, buffer.dtype))
    tape.writes.append(Write(buffer, rows, rest, tape.slot(row)))


def _cat(tape: Tape, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What is joined to the end of a growing state is kept as an output."""
    if (
        tape.growing
        and args
        and args[0]
        and kwargs.keys() <= {"dim"}
        and tape.training == torch.is_grad_enabled()
    ):
        (first, *added), dim = args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0)
        if growing := tape.growing.get(tape.slot(first)):
            state, axis, pieces = growing
            joined = func([tensor.detach() for tensor in args[0]], dim)
            if not pieces or axis == dim % joined.dim():
                pieces += tuple(tape.slot(tape.enter(Tensor.clone, (piece,))) for piece in added)
                tape.growing[tape.add(joined, True)] = state, dim % joined.dim(), pieces
                return joined
    return tape.enter(func, args, kwargs)


def _test(tape: Tape, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if tape.slot(args[0]) not in tape.varying:
        return _question("bool", tape, func, args, kwargs)
    mask, count = tape.enter(spellings.as_mask, args), len(tape.tests)
    outcome = tape.outcomes[count] if count < len(tape.outcomes) else bool(mask)
    tape.tests.append(Test(tape.slot(mask), outcome, users_line()))
    return outcome


def _layer(tape: Tape, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if len(args) != 9 or type(args[3]) is not bool or args[0].shape[int(args[8])] != 1:
        raise Refusal("runs a recurrent layer over several steps at once, so it is not along time")
    return tape.enter(spellings.layer_step, (spellings.LAYERS[func], *args))


_SPECIAL: dict[str, Handler] = {
    "__getitem__": _get_item,
    "__setitem__": _set_item,
    "__bool__": _test,
    "_is_all_true": _all_true,
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
}


def _is_mask_of(index: Any, tensor: Tensor) -> bool:
    return isinstance(index, Tensor) and index.dtype is torch.bool and index.shape == tensor.shape != ()


def _no_tensors(tensor: Tensor) -> int:
    advice = "Choose with torch.where, and write the whole row."
    raise Refusal("writes into a buffer at places that a tensor gives", advice)
