"""The recorder lists the ATen operations that a step calls.

A step that has no script to replay is recorded on every call, so this file is written for speed. It knows nothing of
what can be compiled: it refuses only what a list of calls cannot express.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from backthrough.engine import torch_private
from backthrough.engine.ir.graph import Unsupported
from backthrough.engine.precision import autocast_type
from backthrough.engine.tracing.calls import CHECK, FILL, NOISE, Call, Ref, Varies, replaced, tensors_in
from backthrough.engine.tracing.checks import require
from backthrough.engine.tracing.operators import Operator, aten, operator, without_updates

_LIFT = torch.ops.aten.lift_fresh.default  # torch.tensor(...) or torch.from_numpy(...) inside the step

# Each of these puts a changed view back into the tensor that it was taken from.
_PUT_BACK = {aten.select.int: aten.select_scatter.default, aten.slice.Tensor: aten.slice_scatter.default}
_INDICES = (torch.int32, torch.int64)
_RESHAPES = {each.default for each in (aten.alias, aten.view, aten._unsafe_view, aten.unsqueeze)}

_MOST_KNOWN_RESULTS = 4096
_Form = tuple[torch.Size, tuple[int, ...], Tensor]  # a shape, strides, and an empty tensor of the type
_known_results: dict[Hashable, _Form] = {}


def is_custom_result(tensor: Tensor) -> bool:
    try:
        return isinstance(tensor.grad_fn, BackwardCFunction)
    except RuntimeError:  # PyTorch refuses this for some views whose base has changed. Nothing reads those.
        return False


class Recorder(torch_private.DispatchMode):
    """Unlike `make_fx`, a dispatch mode patches nothing global, so other threads run on undisturbed."""

    def __init__(self, training: bool, device: torch.device, closed: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.training, self.device, self.closed = training, device, closed
        self.setting, self.paused = (torch.get_default_dtype(), device, autocast_type()), False
        self.calls: list[Call] = []
        self.keys: list[Hashable] = []
        self.count = 0
        self.has_read_values = False  # If so, other values in the weights might give another recording.
        self.refs: dict[int, Ref] = {}
        self.kept: dict[int, Tensor] = {}  # They stay alive, so that no id is used twice.
        self.made: list[Tensor] = []
        self.strangers: list[Tensor] = []  # The step has read these without being given them.
        self.unpacked: list[Tensor] = []
        self.read_only: set[int] = set()
        # A view has the id of the tensor that owns its memory, and a (call, part) for each split on the way there.
        self.views: dict[int, tuple[int, tuple[tuple[int, int], ...]]] = {}
        # A view through which a change can be followed has the tensor that it was taken from, and that call.
        self.parents: dict[int, tuple[Tensor, Call]] = {}
        self.aliases: set[int] = set()  # Each of these views is all of its owner, detached.

    def new_ref(self, shape: tuple[int, ...], dtype: torch.dtype, varies: Varies) -> Ref:
        self.count += 1
        return Ref(self.count, shape, dtype, varies)

    def name(self, tensor: Tensor, varies: Varies) -> Ref:
        ref = self.refs[id(tensor)] = self.new_ref(tensor.shape, tensor.dtype, varies)
        self.kept[id(tensor)] = tensor
        return ref

    def given(self, tensor: Tensor, varies: Varies = Varies.NEVER) -> Ref:
        self.read_only.add(id(tensor))
        return self.name(tensor, varies)

    def find(self, tensor: Tensor) -> Ref:
        if ref := self.refs.get(id(tensor)):
            return ref
        if id(tensor) in self.parents:  # Its memory has changed, so the view is taken anew.
            parent, call = self.parents[id(tensor)]
            base = self.find(parent)
            with torch.set_grad_enabled(self.training):
                return self.add(call.name, call.op, [base, *call.args[1:]], self.name(tensor, base.varies))
        if id(tensor) in self.kept:
            raise Unsupported("reads a tensor after changing a view of it in place")
        if self.closed:
            raise Unsupported(
                "reads a tensor that is not one of the cell's parameters, buffers or attributes"
            )
        self.strangers.append(tensor)
        return self.given(tensor)

    def varies(self, tensor: Tensor) -> bool:
        return id(tensor) in self.kept and self.find(tensor).varies > Varies.NEVER

    def has_made(self, tensor: Tensor) -> bool:
        owner = self.views.get(id(tensor), (id(tensor),))[0]
        return owner in self.kept and owner not in self.read_only

    def checked_strangers(self) -> list[Tensor]:
        """Return the tensors from outside. One that is a stand-in under another name, as a Parameter can be, is not."""
        if self.strangers:
            own = {self.kept[at].untyped_storage().data_ptr() for at, ref in self.refs.items() if ref.varies}
            dense = (t for t in self.strangers if t.layout is torch.strided and t.numel())
            if any(t.untyped_storage().data_ptr() in own for t in dense):
                raise Unsupported("wraps its data in a new tensor")
        return self.strangers

    def unpack(self, key: int) -> Tensor:
        self.unpacked.append(self.kept[key])
        return self.kept[key]

    def forget(self) -> None:
        self.kept, self.parents, self.made, self.unpacked, self.strangers = {}, {}, [], [], []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused:
            return func(*args, **(kwargs or {}))
        if func is _LIFT:
            self.has_read_values = True
            return self._constant(args[0])
        func, args = without_updates(func, args)
        kind = operator(func)
        if kind.name == "_linalg_check_errors":
            return self._check_errors(func, args, kwargs or {})
        self.has_read_values |= kind.reads_values
        detached = self.training and not torch.is_grad_enabled()
        if kind.is_fill:
            return self._fill(
                func(*args, **(kwargs or {})), args[-1] if kind.fill_value is None else kind.fill_value
            )
        if kind.noise:
            return self._noise(kind, args, kwargs or {})
        reads: list[Ref] = []
        literals: list[Any] = []
        named = self._with_refs(args, reads, literals)
        options = {}
        if kwargs:
            options = dict(zip(kwargs, self._with_refs(kwargs.values(), reads, literals), strict=True))
        # As text, since 1, 1.0 and True are equal, as are 0.0 and −0.0, and NaN is not equal to itself.
        key = (id(func), detached, self.setting, repr(literals), *options, *reads)
        varies = max([ref.varies for ref in reads], default=Varies.NEVER)
        around = self._around(args[0]) if kind.in_place else []
        if kind.in_place:
            self._overwrite(args[0], kind.name, detached)

        # Nothing may read the rows' values, so a call that was seen before needs only a result of its shape.
        if known := _known_results.get(key):
            result = args[0] if kind.in_place else known[2].new_empty_strided(*known[:2])
        elif not varies or kind.is_view:
            result = func(*args, **(kwargs or {}))
        else:
            result = self._first_result(func, kind, key, args, kwargs or {})
        made = tensors_in(result)
        if kind.is_view:
            owner, path = self.views.get(id(args[0]), (id(args[0]), ()))
            for part, view in enumerate(made):
                self.views[id(view)] = owner, (*path, (len(self.calls), part)) if kind.is_split else path
        self.made += made
        results = [self.name(tensor, varies) for tensor in made]
        self.calls.append(Call(kind.name, func, named, options, reads, results, kind.in_place, detached))
        self.keys.append(key)
        if func is aten.detach.default and id(args[0]) not in self.views:
            self.aliases.add(id(result))  # Under a dispatch mode, `torch.zeros` and the like return one.
        elif kind.is_view and not detached and (func in _PUT_BACK or func in _RESHAPES):
            # Any other view on the way from the owner, such as an expansion, might repeat its elements.
            if id(args[0]) not in self.views or id(args[0]) in self.parents or id(args[0]) in self.aliases:
                self.parents[id(result)] = args[0], self.calls[-1]
        elif around and not detached:
            self._put_back(results[0], around)
        return result

    def require(self, holds: Ref, reason: str) -> None:
        self.add(CHECK, require, [holds, reason], self.new_ref((), torch.bool, holds.varies))

    def _check_errors(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """A factorisation raises its errors through this call, which has no result to keep it alive."""
        if (code := self.find(args[0])).varies:
            passed = self.new_ref(code.shape, torch.bool, code.varies)
            self.require(
                self.add("eq", aten.eq.Scalar, [code, 0], passed), "meets a matrix that it cannot factor"
            )
        else:
            self.has_read_values = True
            func(*args, **kwargs)

    def _around(self, view: Tensor) -> list[tuple[Tensor, Call, Ref]]:
        """List the tensors of which a view is a part, from the smallest, each with its value before a change."""
        if id(view) not in self.parents:
            return []
        parent, call = self.parents[id(view)]
        return [(parent, call, self.find(parent)), *self._around(parent)]

    def _put_back(self, part: Ref, around: list[tuple[Tensor, Call, Ref]]) -> None:
        for parent, call, before in around:
            if put := _PUT_BACK.get(call.op):
                after = self.name(parent, max(before.varies, part.varies))
                part = self.add(f"{call.name}_scatter", put, [before, part, *call.args[1:]], after)
            else:
                part = self.add(
                    "view", aten.view.default, [part, [*before.shape]], self.name(parent, part.varies)
                )

    def _first_result(self, func: Any, kind: Operator, key: Hashable, args: Any, kwargs: Any) -> Any:
        indexes_by_number = kind.name == "index" and all(t.dtype in _INDICES for t in tensors_in(args[1]))
        if kind.reads_values and not indexes_by_number:
            raise Unsupported(f"branches on its data through {kind.name}")
        try:
            result = func(*args, **kwargs)
        except RuntimeError:
            if kind.in_place:
                raise
            # A stand-in's values mean nothing, and may not be a divisor's or a probability's.
            result = func(*replaced(args, Tensor, torch.ones_like), **kwargs)
        for tensor in tensors_in(result):
            if tensor.device != self.device:
                raise Unsupported(f"moves its data to {tensor.device}")
            if not tensor.is_floating_point():
                tensor.zero_()  # It may serve as an index.
        if isinstance(result, Tensor) and (result.is_floating_point() or result.dtype is torch.bool):
            _remember(key, result)
        return result

    def _overwrite(self, target: Tensor, name: str, detached: bool) -> None:
        """Allow a change in place, and forget every other tensor that may share the changed memory."""
        owner, path = self.views.get(id(target), (id(target), ()))
        self.find(target)
        if owner in self.read_only or (detached and target.requires_grad):
            raise Unsupported(f"changes an argument or a weight in place with {name}_")
        if is_custom_result(target) or is_custom_result(self.kept[owner]):
            raise Unsupported(f"changes the result of a custom autograd.Function in place with {name}_")
        for other, (its_owner, its_path) in [*self.views.items(), (owner, (owner, ()))]:
            apart = any(a[0] == b[0] and a[1] != b[1] for a, b in zip(path, its_path, strict=False))
            if its_owner == owner and other != id(target) and not apart:
                self.refs.pop(other, None)

    def _with_refs(self, values: Any, reads: list[Ref], literals: list[Any]) -> list[Any]:
        """Put a Ref in place of each tensor. `reads` gets those Refs, and `literals` all else."""
        named: list[Any] = []
        for value in values:
            if isinstance(value, Tensor):
                # Noise fills memory in its order, which a result takes from its arguments.
                literals.append(
                    ...
                    if value.layout is not torch.strided or value.is_contiguous()
                    else (..., value.stride())
                )
                value = self.find(value)
                reads.append(value)
            elif isinstance(value, list):
                literals.append([])
                value = self._with_refs(value, reads, literals[-1])
            else:
                literals.append(value)
            named.append(value)
        return named

    def add(self, name: str, op: Any, args: Sequence[Any], result: Ref, **options: Any) -> Ref:
        """Record a call that stands for something else that the step did."""
        reads = [arg for arg in args if isinstance(arg, Ref)]
        detached = self.training and not torch.is_grad_enabled()
        self.calls.append(Call(name, op, args, options, reads, [result], detached=detached))
        literals = repr([[... if isinstance(arg, Ref) else arg for arg in args], options])
        self.keys.append((op, detached, literals, *reads, result))
        return result

    def einsum(self, equation: str, operands: Sequence[Tensor], is_matmul: bool = False) -> Tensor:
        """The result has the strides that the step's own call would give it, as noise that is like it fills them."""
        refs = [self.find(operand) for operand in operands]
        key, self.paused = (equation, is_matmul, self.setting, *refs, *map(Tensor.stride, operands)), True
        try:
            shape, strides, like = _known_results.get(key) or _remember(
                key, torch.matmul(*operands) if is_matmul else torch.einsum(equation, *operands)
            )
            result: Tensor = like.new_empty_strided(shape, strides)
            if torch.is_grad_enabled() and any(operand.requires_grad for operand in operands):
                result = result.requires_grad_().clone()  # A leaf could not be changed in place.
        finally:
            self.paused = False
        self.made.append(result)
        self.add(
            "einsum", torch.einsum, [equation, *refs], self.name(result, max(ref.varies for ref in refs))
        )
        return result

    def _fill(self, tensor: Tensor, value: Any) -> Tensor:
        self.made.append(tensor)
        ref = self.name(tensor, Varies.NEVER)
        self.add(
            FILL, torch.full, [tuple(tensor.shape), value], ref, dtype=tensor.dtype, device=tensor.device
        )
        return tensor

    def _noise(self, kind: Operator, args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Record a draw without making it, so that the generator stays where it was."""
        spelt = kind.name in ("normal", "multinomial") or (kind.name == "bernoulli" and len(args) < 2)
        if tensors_in(args[1:]) or (spelt and not kind.in_place):
            raise Unsupported(f"draws random numbers with {kind.name} from a tensor of parameters")
        if kind.in_place:
            result: Tensor = args[0]
            self._overwrite(result, kind.name, detached=True)
        elif kind.name == "bernoulli":
            result = args[0].new_empty(args[0].shape)
        else:
            empty: Any = torch.empty_like if isinstance(args[0], Tensor) else torch.empty
            result = empty(args[0], **{name: kwargs[name] for name in kwargs.keys() - {"generator"}})
        self.made.append(result)
        self.add(
            NOISE,
            kind.noise,
            args[1:],
            self.name(result, Varies.WITH_TIME),
            generator=kwargs.get("generator"),
            strides=result.stride(),
        )
        return result

    def _constant(self, tensor: Tensor) -> Tensor:
        ref, values = self.given(tensor), tensor.cpu().numpy()
        options = {"dtype": ref.dtype, "device": tensor.device}
        self.calls.append(Call("tensor", torch.tensor, [values.tolist()], options, [], [ref]))
        self.keys.append((ref, values.tobytes()))
        return tensor


def _remember(key: Hashable, result: Tensor) -> _Form:
    if len(_known_results) >= _MOST_KNOWN_RESULTS:
        _known_results.clear()
    return _known_results.setdefault(key, (result.shape, result.stride(), result.new_empty(0)))
