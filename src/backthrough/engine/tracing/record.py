"""Run a step once on stand-in rows, and refuse what it does behind the recorder's back."""

import inspect
from collections.abc import Callable, Sequence
from itertools import takewhile
from traceback import walk_stack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backthrough.engine import torch_private
from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.tracing.calls import NOISE, Recording, Varies, replaced, tensors_in
from backthrough.engine.tracing.checks import require
from backthrough.engine.tracing.recorder import Recorder, is_custom_result
from backthrough.engine.tracing.replay import Script, Writer
from backthrough.engine.tracing.selections import REFUSAL, Selections
from backthrough.engine.tracing.spellings import DRAWS, PRODUCTS, READS, with_dense_weight
from backthrough.engine.tracing.surrogates import record_surrogates

_APPLY = vars(torch.autograd.Function)["apply"].__func__.__code__

# These functions do their work without an ATen call.
_EDITS_AUTOGRAD = {"detach_", "requires_grad_", "retain_grad", "register_hook", "__set__", "backward", "grad"}
_SHARES_MEMORY = {
    "numpy",
    "__array__",
    "__dlpack__",
    "data_ptr",
    "storage",
    "untyped_storage",
    "apply_",
    "map_",
}
_READS_VALUES = {"tolist", "__repr__", "__format__", "__deepcopy__", "tensor", "as_tensor", "asarray"}
_READS_VALUES |= _SHARES_MEMORY
# The answers to these change from step to step, or with the caller's tensors, and a stand-in has only one.
_UNSETTLED = {"requires_grad", "grad_fn", "is_leaf", "grad", "_base", "_version"}
_UNSETTLED |= {"is_inference", "is_contiguous", "stride", "storage_offset"}
# PyTorch takes the first two apart in ways that depend on the size of the batch, so they are recorded whole.
_WATCHED = {"einsum", "matmul", "require", *READS, *(draw.__name__ for draw in DRAWS)}
_WATCHED |= _EDITS_AUTOGRAD | _READS_VALUES


class StandIn(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    varies: Varies


def record(
    function: Callable[..., Sequence[Tensor]],
    arguments: Sequence[StandIn],
    tensors: list[Tensor],
    *,
    device: torch.device,
    closed: bool = True,
) -> tuple[Recording, Script | None]:
    """Record `function` on these arguments. A `closed` one may read only `tensors`; any other adds to that list."""
    training = torch.is_grad_enabled()
    recorder = Recorder(training, device, closed)
    # The hooks keep this run out of any activation checkpoint that is open around the layer.
    unsaved = torch.autograd.graph.saved_tensors_hooks(id, recorder.unpack)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(training), unsaved:
            rows = [
                torch.empty(shape, dtype=dtype, device=device, requires_grad=training)
                if dtype.is_floating_point
                else torch.zeros(shape, dtype=dtype, device=device)
                for shape, dtype, _ in arguments
            ]
            row_refs = [recorder.given(row, each.varies) for row, each in zip(rows, arguments, strict=True)]
            copies = {id(tensor): tensor.detach().clone() for tensor in tensors if tensor.is_inference()}
            tensor_refs = [recorder.given(copies.get(id(tensor), tensor)) for tensor in tensors]
            lookout = Lookout(recorder, copies)
            writer = Writer(recorder, rows, tensors)
            with recorder, lookout, writer:
                returned = function(*rows)
            if any(id(tensor) in lookout.selections.known for tensor in returned):
                raise Unsupported(REFUSAL)
            results = [recorder.find(tensor) for tensor in returned]
            _check_order_of_noise(recorder, arguments, returned)
            if training and any(map(is_custom_result, recorder.made)):
                results = record_surrogates(recorder, lookout, results)
        tensors += recorder.checked_strangers()
        tensor_refs += map(recorder.find, recorder.strangers)
        key = (*row_refs, *tensor_refs, *recorder.keys, *results)
        recording = Recording(
            row_refs, tensor_refs, recorder.calls, results, key, recorder.has_read_values, device
        )
        return recording, writer.script(returned, recording)
    finally:
        recorder.forget()  # Their graph holds the hooks and so the recorder, in a cycle that nothing would collect.


def _check_order_of_noise(recorder: Recorder, rows: Sequence[StandIn], returned: Sequence[Tensor]) -> None:
    """Noise fills memory in its order, so a state that comes back transposed would get other noise at the next step."""
    if any(call.name == NOISE for call in recorder.calls):
        for state in returned[: sum(row.varies is Varies.WITH_STATE for row in rows)]:
            if not torch.empty_like(state).is_contiguous():
                raise Unsupported("draws noise, and returns a state whose axes are out of order in memory")


class Lookout(TorchFunctionMode):
    """This mode refuses what would pass the recorder unseen, and puts copies in place of the weights that were
    made in inference mode, which autograd does not take."""

    def __init__(self, recorder: Recorder, copies: dict[int, Tensor]) -> None:
        self.recorder, self.copies, self.selections = recorder, copies, Selections(recorder)
        self.dispatch_modes = torch_private.dispatch_modes() + 1  # The recorder's is about to open.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_private.dispatch_modes() > self.dispatch_modes:
            raise Unsupported("opens a dispatch mode, under which autograd and ATen can see different calls")
        if self.copies:
            args, kwargs = replaced((args, kwargs), Tensor, lambda t: self.copies.get(id(t), t))
        name = getattr(func, "__name__", "")
        asked = func.__self__.__name__ if name == "__get__" else name
        if asked in _UNSETTLED and self.recorder.varies(args[0]) and not _in_custom_forward():
            raise Unsupported(f"asks for .{asked}, which can differ from step to step")
        if self.selections.concern(asked, args, kwargs):
            return self.selections.call(name, func, args, kwargs or {})
        if name in PRODUCTS and any(each.layout is not torch.strided for each in tensors_in(args)):
            with self:
                return with_dense_weight(func, *args, **(kwargs or {}))
        if name in _WATCHED:
            if name in _EDITS_AUTOGRAD:
                what = f"sets .{func.__self__.__name__}" if name == "__set__" else f"calls {name}"
                raise Unsupported(f"{what} on a tensor, which changes autograd's graph or hooks into it")
            if name == "as_tensor" and args and isinstance(args[0], Tensor):
                return func(*args, **(kwargs or {}))  # It only casts.
            if func is require:
                return self.recorder.require(self.recorder.find(args[0]), args[1])
            read: list[Tensor] = []
            replaced((args, kwargs), Tensor, read.append)
            varies = any(map(self.recorder.varies, read))
            has_number = name == "bernoulli" and (len(args) > 1 or "p" in (kwargs or {}))
            if spelling := (varies and READS.get(name)) or (read and not has_number and DRAWS.get(func)):
                with self:
                    return spelling(*args, **(kwargs or {}))
            if varies:
                if name in _READS_VALUES:
                    raise Unsupported(f"reads its data into Python through {name}")
                if name == "matmul" and not kwargs:
                    return self.recorder.einsum(_matmul_equation(*args), read, is_matmul=True)
                if name == "einsum" and isinstance(args[0], str):
                    return self.recorder.einsum(args[0], read)
            elif name in _SHARES_MEMORY and any(map(self.recorder.has_made, read)):
                raise Unsupported(f"hands out the memory of a tensor that it made, through {name}")
            elif name in _READS_VALUES and read:
                self.recorder.has_read_values = True
        return func(*args, **kwargs) if kwargs else func(*args)


def _in_custom_forward() -> bool:
    """Say whether a custom `autograd.Function` is asking, as one does to learn whether it must save its arguments."""
    codes = (frame.f_code for frame, _ in walk_stack(inspect.currentframe()))
    return _APPLY in takewhile(lambda code: code is not record.__code__, codes)


def _matmul_equation(left: Tensor, right: Tensor) -> str:
    m, n = "m" if left.dim() > 1 else "", "n" if right.dim() > 1 else ""
    if left.shape[-1] != right.shape[-1 - len(n)]:  # einsum would broadcast a size of one.
        raise Unsupported("multiplies matrices whose shapes do not fit")
    return f"...{m}k,...k{n}->...{m}{n}"
