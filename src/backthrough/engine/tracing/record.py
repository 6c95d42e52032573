"""Run a step once on stand-in rows, and record the ATen operations that it calls.

A user's step is recorded on every call of its layer, so this file is written for speed. It knows nothing of what
can be compiled: it refuses only what a list of calls cannot express.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backthrough.engine import torch_private
from backthrough.engine.ir.graph import Unsupported

aten = torch.ops.aten
_LIFT = aten.lift_fresh.default  # torch.tensor(...) or torch.from_numpy(...) inside the step

# These functions do their work without an ATen call.
_EDITS_AUTOGRAD = {"detach_", "requires_grad_", "retain_grad", "register_hook", "__set__", "backward", "grad"}
_READS_VALUES = {"tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "__deepcopy__"}
_READS_VALUES |= {
    "data_ptr",
    "storage",
    "untyped_storage",
    "apply_",
    "map_",
    "tensor",
    "as_tensor",
    "asarray",
}
_UNRECORDED = _EDITS_AUTOGRAD | _READS_VALUES

_is_per_row = attrgetter("per_row")

_MOST_KNOWN_RESULTS = 4096
_known_results: dict[Hashable, tuple[torch.Size, Tensor]] = {}  # a shape, and a tensor of the type


class Ref(NamedTuple):
    """A Ref stands for a tensor of the recording. One that is not `per_row` depends on the weights alone."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    per_row: bool


class Call(NamedTuple):
    """A call has a Ref in place of each tensor. One that works in place gives its argument a new Ref."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    reads: Sequence[Ref]
    results: Sequence[Ref]
    in_place: bool = False


class Recording(NamedTuple):
    """Two recordings with equal keys compute the same function of their rows and tensors."""

    rows: list[Ref]
    tensors: list[Ref]
    calls: list[Call]
    results: list[Ref]
    key: Hashable


def record(
    function: Callable[..., Sequence[Tensor]], shapes: Sequence[tuple[int, ...]], tensors: Sequence[Tensor]
) -> Recording:
    """Record `function` on a float32 argument of each shape. It may read `tensors`, and no others."""
    training = torch.is_grad_enabled()
    recorder = _Recorder(training)
    # The hooks keep this run out of any activation checkpoint that is open around the layer.
    unsaved = torch.autograd.graph.saved_tensors_hooks(id, torch.empty)
    with torch.inference_mode(False), torch.set_grad_enabled(training), unsaved:
        rows = [torch.empty(s, dtype=torch.float32, device="cpu", requires_grad=training) for s in shapes]
        row_refs = [recorder.name(row, per_row=True) for row in rows]
        copies = {id(tensor): tensor.detach().clone() for tensor in tensors if tensor.is_inference()}
        tensor_refs = [recorder.name(copies.get(id(tensor), tensor), per_row=False) for tensor in tensors]
        with recorder, _Lookout(recorder.refs, copies):
            returned = function(*rows)
    results = [recorder.find(tensor) for tensor in returned]
    key = (*row_refs, *tensor_refs, *recorder.keys, *results)
    return Recording(row_refs, tensor_refs, recorder.calls, results, key)


def without_dead(calls: list[Call], results: Sequence[Ref]) -> list[Call]:
    """Keep the calls on which `results` depend."""
    wanted, live = set(results), []
    for call in reversed(calls):
        if wanted.intersection(call.results):
            live.append(call)
            wanted.update(call.reads)
    return live[::-1]


def replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Copy nested arguments, with `change` applied to each one of this kind."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(replaced(item, kind, change) for item in value)
    if isinstance(value, dict):
        return {name: replaced(item, kind, change) for name, item in value.items()}
    return value


def tensors_in(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else [t for t in result or () if isinstance(t, Tensor)]


class _Lookout(TorchFunctionMode):
    """This mode refuses what would pass the recorder unseen, and puts copies in place of the weights that were
    made in inference mode, which autograd does not take."""

    def __init__(self, refs: dict[int, Ref], copies: dict[int, Tensor]) -> None:
        self.refs, self.copies = refs, copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(func, "__name__", "")) in _UNRECORDED:
            if name in _EDITS_AUTOGRAD:
                what = f"sets .{func.__self__.__name__}" if name == "__set__" else f"calls {name}"
                raise Unsupported(f"{what} on a tensor, which changes autograd's graph or hooks into it")
            read: list[Tensor] = []
            replaced((args, kwargs), Tensor, read.append)
            if any(id(tensor) in self.refs and self.refs[id(tensor)].per_row for tensor in read):
                raise Unsupported(f"reads its data into Python through {name}")
        if self.copies:
            args, kwargs = replaced((args, kwargs), Tensor, lambda t: self.copies.get(id(t), t))
        return func(*args, **kwargs) if kwargs else func(*args)


class _Operator(NamedTuple):
    name: str
    in_place: bool
    is_view: bool


@cache
def _operator(func: Any) -> _Operator:
    name = func.overloadpacket.__name__
    if torch.Tag.nondeterministic_seeded in func.tags:
        raise Unsupported(f"draws random numbers with {name}")
    if torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags:
        raise Unsupported(f"branches on its data through {name}")
    if name == "native_batch_norm":  # It updates its buffers without saying so.
        raise Unsupported("uses batch normalisation")
    if func.namespace != "aten":
        raise Unsupported(f"calls {func}, which is not one of PyTorch's own operators")
    in_place = torch_private.mutates(func)
    if in_place and (not name.endswith("_") or name.startswith("_")):
        raise Unsupported(f"writes into a tensor with {name}")
    return _Operator(name, in_place, func.is_view)


class _Recorder(torch_private.DispatchMode):
    """Unlike `make_fx`, a dispatch mode patches nothing global, so other threads run on undisturbed."""

    def __init__(self, training: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.training, self.default_dtype = training, torch.get_default_dtype()
        self.calls: list[Call] = []
        self.keys: list[Hashable] = []
        self.kept: list[Tensor] = []  # They stay alive, so that no id is used twice.
        self.refs: dict[int, Ref] = {}
        self.shared: set[int] = set()  # These tensors must not be changed in place.

    def name(self, tensor: Tensor, per_row: bool, shared: bool = True) -> Ref:
        ref = self.refs[id(tensor)] = Ref(len(self.kept), tensor.shape, tensor.dtype, per_row)
        self.kept.append(tensor)
        if shared:
            self.shared.add(id(tensor))
        return ref

    def find(self, tensor: Tensor) -> Ref:
        if id(tensor) not in self.refs:
            raise Unsupported(
                "reads a tensor that is not one of the cell's parameters, buffers or attributes"
            )
        return self.refs[id(tensor)]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _LIFT:
            return self._constant(args[0])
        name, in_place, is_view = _operator(func)
        if self.training and not torch.is_grad_enabled():
            raise Unsupported(f"calls {name} under no_grad or in a custom autograd.Function")
        if in_place and id(args[0]) in self.shared:
            raise Unsupported(f"changes an argument, a weight or a view in place with {name}")
        reads: list[Ref] = []
        literals: list[Any] = []
        named = self._with_refs(args, reads, literals)
        options = {}
        if kwargs:
            options = dict(zip(kwargs, self._with_refs(kwargs.values(), reads, literals), strict=True))
        # As text, since 1, 1.0 and True are equal, as are 0.0 and −0.0, and NaN is not equal to itself.
        key = (id(func), self.default_dtype, repr(literals), *options, *reads)
        per_row = any(map(_is_per_row, reads))

        # Nothing may read the rows' values, so a call that was seen before needs only a result of its shape.
        if known := _known_results.get(key):
            result = args[0] if in_place else known[1].new_empty(known[0])
        else:
            result = func(*args, **(kwargs or {}))
            if per_row and not is_view and isinstance(result, Tensor):
                _remember(key, result)
        if is_view:
            self.shared.add(id(args[0]))
        results = [self.name(tensor, per_row, is_view) for tensor in tensors_in(result)]
        self.calls.append(Call(func, named, options, reads, results, in_place))
        self.keys.append(key)
        return result

    def _with_refs(self, values: Any, reads: list[Ref], literals: list[Any]) -> list[Any]:
        """Put a Ref in place of each tensor. `reads` gets those Refs, and `literals` all else."""
        named: list[Any] = []
        for value in values:
            if isinstance(value, Tensor):
                value = self.find(value)
                reads.append(value)
                literals.append(...)
            elif isinstance(value, list):
                literals.append([])
                value = self._with_refs(value, reads, literals[-1])
            else:
                literals.append(value)
            named.append(value)
        return named

    def _constant(self, tensor: Tensor) -> Tensor:
        ref, values = self.name(tensor, per_row=False), tensor.numpy()
        self.calls.append(
            Call(torch.tensor, [values.tolist()], {"dtype": ref.dtype, "device": "cpu"}, [], [ref])
        )
        self.keys.append((ref, values.tobytes()))
        return tensor


def _remember(key: Hashable, result: Tensor) -> None:
    if not result.is_cpu:
        raise Unsupported(f"moves its data to {result.device}")
    if len(_known_results) >= _MOST_KNOWN_RESULTS:
        _known_results.clear()
    if result.is_contiguous():
        _known_results[key] = result.shape, result.new_empty(0)
