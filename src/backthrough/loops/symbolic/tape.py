"""List the PyTorch functions that a step calls, while it runs on the real tensors of the run's first step.

A tensor in a slot is a *state*, an *input* that is new at each step, one from *outside* the loop, or made by an entry.
Nothing outside is changed: a write to it is either noted for later, or made to a copy that is then carried as a state.
"""

import inspect
from collections.abc import Callable, Container, Sequence
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from backthrough.engine.places import Place, is_library
from backthrough.engine.tracing.calls import replaced, tensors_in
from backthrough.loops.rows import Row
from backthrough.loops.symbolic import indexing, spellings
from backthrough.loops.symbolic.audit import Audit, is_trusted
from backthrough.loops.symbolic.effects import Effects, effects_of, memory_of
from backthrough.loops.symbolic.entries import Entry, Origin, decoded, encoded
from backthrough.loops.symbolic.heap import VALUES
from backthrough.loops.symbolic.numbers import Run, Varying, is_steady, values_of
from backthrough.loops.symbolic.stops import Again, Refusal, unwatched

MOST_ENTRIES = 2000

_TENSORS = (Tensor, nn.Parameter, Row)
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
# These may be asked of a tensor that is the same at every step. All other functions must give tensors.
_VALUES = {
    "item",
    "tolist",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "equal",
    "allclose",
    "is_nonzero",
}
_FACTS = {"requires_grad", "is_leaf", "is_contiguous", "stride", "is_inference", "type"}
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
    "ne",
}
_ARITHMETIC |= {"iadd", "isub", "imul", "idiv", "radd", "rmul", "rdiv", "rtruediv", "rpow"}
_UNKNOWN = Effects(True, (), frozenset())  # A custom function may draw.


class Input(NamedTuple):
    slot: int
    base: int | None  # It is the slot of the tensor that `gather` takes, along with the number of steps.
    gather: Callable[[Any, int], Tensor]


class Write(NamedTuple):
    buffer: Tensor
    rows: indexing.Rows
    rest: tuple[Any, ...]
    slot: int


class Test(NamedTuple):
    """The step has branched on its data."""

    slot: int
    outcome: bool
    place: Place | None


class Tape(TorchFunctionMode):
    """`in_place` has the numbers, in order of meeting, of the tensors from outside that the step is known to change.

    The step's first tests of its data get the `outcomes`, and later ones the truth.
    """

    def __init__(
        self, run: Run, audit: Audit, lasting: Container[int], in_place: set[int], outcomes: Sequence[bool]
    ) -> None:
        self.run, self.audit, self.lasting, self.in_place, self.outcomes = (
            run,
            audit,
            lasting,
            in_place,
            outcomes,
        )
        self.training = torch.is_grad_enabled()
        self.values: list[Tensor] = []
        self.varying: set[int] = set()
        self.entries: list[Entry] = []
        self.origins: list[Origin] = []
        self.inputs: list[Input] = []
        self.writes: list[Write] = []
        self.tests: list[Test] = []
        self.outside: dict[int, Tensor] = {}
        self.originals: dict[int, Tensor] = {}  # For each state, this is the user's tensor.
        self.changed_in_place: dict[int, int] = {}  # These states' numbers among the tensors from outside.
        self.written: set[int] = set()  # This is the memory that entries have changed.
        self.read_whole: list[Tensor] = []  # Inputs are taken from these before the first step.
        self.growing: dict[int, tuple[int, int, tuple[int, ...]]] = {}  # (state, axis, what was joined to it)
        self.draws = False
        self.custom_entries: list[Entry] = []
        self._slots: dict[int, int] = {}
        self._made_inputs: dict[object, int] = {}
        self._selections: dict[
            int, tuple[int, int, int]
        ] = {}  # (the mask, the whole tensor, the entries so far)
        self._custom: tuple[FrameType, Any, tuple[Any, ...], dict[str, Any], set[int]] | None = None
        audit.on_custom_function = self._custom_function

    def state(self, original: Tensor, grows: bool = False) -> Tensor:
        """Make a stand-in. Nothing but the place that it is put in leads to it."""
        _check_type(original)
        stand_in = original.detach().clone()
        self.originals[slot := self._add(stand_in, True)] = original
        if grows:
            self.growing[slot] = slot, 0, ()
        return stand_in

    def input(self, first: Tensor, gather: Callable[[Any, int], Tensor], base: int | None = None) -> Tensor:
        _check_type(first)
        stand_in = first.detach()
        self.inputs.append(Input(self._add(stand_in, True), base, gather))
        return stand_in

    def items(self, items: Sequence[Any]) -> Any:
        """Make the stand-in for something that Python takes from a list at each step."""
        first, run = items[0], self.run
        if isinstance(first, Tensor):
            kinds = [isinstance(each, Tensor) and (each.shape, each.dtype, each.device) for each in items]
            run.end_after(next((k for k, kind in enumerate(kinds) if kind != kinds[0]), len(items)))
            if any(id(each) in self._slots and self._slots[id(each)] in self.varying for each in items):
                raise Refusal("picks, by the step's number, among tensors that the step has made")
            self.read_whole += items[: run.steps]
            return self.input(first, lambda _, steps: torch.stack(list(items[:steps])))
        if type(first) is tuple and all(type(each) is tuple and len(each) == len(first) for each in items):
            return tuple(self.items(column[: run.steps]) for column in zip(*items, strict=True))
        if type(first) in VALUES or hasattr(first, "__float__"):
            return run.number(list(items))
        same = next((k for k, each in enumerate(items) if each is not first), len(items))
        run.end_after(same, f"takes another {type(first).__name__} at each step, so it is not along time", "")
        return first

    def rows(self, tensor: Tensor, rows: indexing.Rows) -> Tensor:
        base = self.slot(tensor)
        if base in self.varying:
            raise Refusal(
                "indexes, by the step's number, a tensor that changes", "Carry it in a variable instead."
            )
        key = base, rows.axis, rows.window, rows.places if type(rows.places) is range else tuple(rows.places)
        if key not in self._made_inputs:
            self.read_whole.append(tensor)
            self._made_inputs[key] = self.slot(self.input(rows.first(tensor), rows.all, base))
        return self.values[self._made_inputs[key]]

    def slot(self, tensor: Tensor) -> int:
        if (slot := self._slots.get(id(tensor))) is not None:
            return slot
        if id(tensor) not in self.lasting:
            advice = "Make it before the loop, or with torch.zeros and its like."
            raise Refusal("uses a tensor that was not made by one of PyTorch's functions", advice)
        _check_type(tensor)
        number = len(self.outside) + len(self.changed_in_place)
        if number in self.in_place:
            slot = self._slots[id(tensor)] = self._slots[id(self.state(tensor))]
            self.changed_in_place[slot] = number
        else:
            slot = self._add(tensor, False)
            self.outside[slot] = tensor
        return slot

    def result(self, tensor: Tensor) -> int:
        """Find the slot of a tensor that outlives the step."""
        self._check_whole([slot := self.slot(tensor)])
        return slot

    def is_joined(self, old: Tensor, new: Any) -> bool:
        """Say whether the new state is the old one with something joined to its end."""
        start, slot = self._slots[id(old)], self._slots.get(id(new))
        for entry in reversed(self.entries):
            if slot in entry.results and entry.function in (torch.cat, torch.concat, torch.concatenate):
                slot = entry.reads[0]
        return slot == start and new.shape != old.shape

    def check_settings(self) -> None:
        if torch.is_grad_enabled() != self.training:
            raise Refusal("leaves gradients switched on or off")

    def _add(self, tensor: Tensor, varies: bool) -> int:
        slot = self._slots[id(tensor)] = len(self.values)
        self.values.append(tensor)
        if varies:
            self.varying.add(slot)
        return slot

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.audit.paused:
            return func(*args, **(kwargs or {}))
        return unwatched(self._call, func, args, kwargs or {})

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.__name__
        if is_attribute := name == "__get__":
            name = func.__self__.__name__
        if name in _KINDS or name in _SIZES:
            if name in _SIZES and (self.growing or self._selections):
                self._check_whole([self._slots.get(id(args[0]), -1)])
            return func(*args, **kwargs)
        if name in _HIDDEN or not is_trusted(getattr(func, "__globals__", {}).get("__name__", "torch")):
            what = f"sets .{func.__self__.__name__} of a tensor" if name == "__set__" else f"calls {name}"
            raise Refusal(f"{what}, which must happen at every step", "Move that out of the loop.")
        if self._custom:
            return self._within_custom_function(func, args, kwargs)
        if is_attribute and name not in _VIEWS and name not in _FACTS:
            if name != "data":
                raise Refusal(f"reads .{name} of a tensor")
            func = Tensor.detach
        elif special := _SPECIAL.get(name):
            if (result := special(self, func, *args, **kwargs)) is not NotImplemented:
                return result
        elif len(args) == 2 and Varying in (type(args[0]), type(args[1])) and name.strip("_") in _ARITHMETIC:
            args = self._with_number_as_input(args)
        return self._enter(func, args, kwargs, name)

    def _enter(self, func: Any, args: Any, kwargs: dict[str, Any], name: str = "") -> Any:
        reads: list[int] = []

        def read(tensor: Tensor) -> int:
            reads.append(slot := self.slot(tensor))
            return slot

        arguments, options = encoded(args, read), encoded(kwargs.items(), read) if kwargs else ()
        if self.growing or self._selections:
            self._check_whole(reads)
        values, varies = self.values, not self.varying.isdisjoint(reads)
        if name in _VALUES or (name in _FACTS and len(args) == 1 and not kwargs):
            if varies or (name in _FACTS and reads[0] not in self.outside):
                raise Refusal(
                    f"reads a tensor into Python through {name}",
                    "Keep it a tensor, and read it after the loop.",
                )
            return func(*decoded(arguments, values), **kwargs)

        def call(tensors: Any) -> Any:
            return (
                func(*decoded(arguments, tensors), **dict(decoded(options, tensors)))
                if options
                else func(*decoded(arguments, tensors))
            )

        effects = effects_of(
            (func, arguments, options),
            [values[slot] for slot in reads],
            lambda copies: call(dict(zip(reads, copies, strict=True))),
        )
        for place in effects.writes:
            self._allow_write(reads[place])
        result = call(values)
        made = tensors_in(result)
        if not (made and (made[0] is result or len(made) == len(result))) and not (
            result is None and effects.writes
        ):
            raise Refusal(
                f"reads a tensor into Python through {name}", "Keep it a tensor, and read it after the loop."
            )
        self._note(func, arguments, options, reads, made, effects)
        return self._as_the_user_knows_it(result) if self.changed_in_place else result

    def _note(
        self, func: Any, arguments: Any, options: Any, reads: list[int], made: list[Tensor], effects: Effects
    ) -> None:
        acts = effects.draws or bool(effects.writes)
        if not acts and all(id(tensor) in self._slots for tensor in made):
            return  # It has returned its argument, as `x.float()` does.
        if torch.is_grad_enabled() > self.training:
            raise Refusal("turns gradients on")
        if len(self.entries) >= MOST_ENTRIES:
            raise Refusal(f"calls over {MOST_ENTRIES:,} functions in a step, so it is not along time")
        self.draws |= effects.draws
        varies = acts or not self.varying.isdisjoint(reads)
        results = [
            self._slots[id(each)] if id(each) in self._slots else self._add(each, varies) for each in made
        ]
        detached = self.training and not torch.is_grad_enabled()
        self.entries.append(Entry(func, arguments, options, tuple(reads), tuple(results), detached, varies))
        self.origins.append(Origin(_users_line(), effects.operators))

    def _as_the_user_knows_it(self, result: Any) -> Any:
        slot = self._slots.get(id(result))
        return self.originals[slot] if slot in self.changed_in_place else result

    def _allow_write(self, slot: int) -> None:
        memory = memory_of(self.values[slot])
        sharing = [other for other, tensor in enumerate(self.values) if memory_of(tensor) == memory]
        if any(each.slot in sharing for each in self.inputs):
            raise Refusal("changes a row of a tensor in place", "Assign it whole, as in out[t] = value.")
        if (owner := sharing[0]) in self.outside:
            self.in_place.add(sorted([*self.outside, *self.changed_in_place]).index(owner))
            raise Again
        if owner in self.originals and owner not in self.changed_in_place:
            raise Refusal("changes a state in place, and then replaces it", "Write h = h + x for h += x.")
        self.written.add(memory)
        self.varying.update(sharing)

    def _check_whole(self, slots: Sequence[int]) -> None:
        if not self.growing.keys().isdisjoint(slots):
            raise Refusal("reads a tensor that grows at each step", "Carry a state of one size.")
        if not self._selections.keys().isdisjoint(slots):
            raise Refusal("computes with what a mask selects, whose size changes", "Choose with torch.where.")

    def _with_number_as_input(self, operands: Any) -> list[Any]:
        """A tensor with no axes acts in arithmetic as a Python number does, if it has the result's type."""
        number, other = operands if type(operands[0]) is Varying else operands[::-1]
        values = values_of(number)
        if not isinstance(other, Tensor) or is_steady(number):
            return list(operands)
        dtype, device = torch.result_type(other, values[0]), other.device
        if dtype not in (torch.float32, torch.float64, torch.int64):
            return list(operands)
        series = torch.tensor(values, dtype=dtype, device=device)
        row = self.input(series[0], lambda _, steps: series[:steps])
        return [row if each is number else each for each in operands]

    def _get_item(self, func: Any, tensor: Tensor, index: Any) -> Any:
        if indexing.is_by_step(index) and self.slot(tensor) not in self.varying:
            rows, rest = indexing.split(tensor, index, self.run)
            row = self.rows(tensor, rows)
            return self._enter(func, (row, rest), {}) if rest else row
        if _is_mask_of(index, tensor) and self.slot(index) in self.varying:
            self._check_whole(slots := [self.slot(index), self.slot(tensor)])
            selection = self.values[slots[1]].detach()[self.values[slots[0]]]
            self._selections[self._add(selection, True)] = *slots, len(self.entries)  # type: ignore[assignment]
            return selection
        return NotImplemented

    def _set_item(self, func: Any, tensor: Tensor, index: Any, value: Any) -> Any:
        if _is_mask_of(index, tensor):
            mask, source, entries = self._selections.get(self._slots.get(id(value), -1), (None, 0, 0))
            if mask == self.slot(index) and entries == len(self.entries) and value.dtype is tensor.dtype:
                return self._enter(spellings.copy_where, (tensor, index, self.values[source]), {})
            if type(value) in (int, float, bool):
                self._enter(Tensor.masked_fill_, (tensor, index, value), {})
                return None
        if not indexing.is_by_step(index) or id(tensor) not in self.lasting:
            return NotImplemented
        _check_type(tensor)
        rows, rest = indexing.split(tensor, index, self.run)
        rest = tuple(decoded(encoded(rest, _no_tensors), ()))
        if (
            not isinstance(value, Tensor)
            or type(rows.places) is not range
            or abs(rows.places.step) < (rows.window or 1)
        ):
            raise Refusal("writes into a buffer in a way that is not one new row at each step")
        if self.training != torch.is_grad_enabled() or any(
            type(part) in (list, tuple, bool) for part in rest
        ):
            raise Refusal("writes into a buffer without gradients, or by a list of places")
        shape = tuple(rows.first(tensor)[rest].shape)
        row = self._enter(spellings.as_written, (value, shape, tensor.dtype), {})
        self.writes.append(Write(tensor, rows, rest, self.slot(row)))
        return None

    def _cat(self, func: Any, tensors: Any = (), dim: Any = 0, **others: Any) -> Any:
        slots = [self._slots.get(id(tensor), -1) for tensor in tensors]
        if others or not slots or slots[0] not in self.growing:
            return NotImplemented
        state, axis, pieces = self.growing[slots[0]]
        joined = func([tensor.detach() for tensor in tensors], dim)
        if (pieces and axis != dim % joined.dim()) or self.training != torch.is_grad_enabled():
            return NotImplemented
        pieces += tuple(self.slot(self._enter(Tensor.clone, (piece,), {})) for piece in tensors[1:])
        self.growing[self._add(joined, True)] = state, dim % joined.dim(), pieces
        return joined

    def _test(self, func: Any, tensor: Tensor) -> Any:
        if self.slot(tensor) not in self.varying:
            return NotImplemented
        mask, count = self._enter(spellings.as_mask, (tensor,), {}), len(self.tests)
        outcome = self.outcomes[count] if count < len(self.outcomes) else bool(mask)
        self.tests.append(Test(self.slot(mask), outcome, _users_line()))
        return outcome

    def _layer(self, func: Any, *args: Any, **kwargs: Any) -> Any:
        if func not in spellings.LAYERS or len(args) != 9 or type(args[3]) is not bool:
            return NotImplemented
        if args[0].shape[int(args[8])] != 1:
            raise Refusal("runs a recurrent layer over several steps at once, so it is not along time")
        return self._enter(spellings.layer_step, (spellings.LAYERS[func], *args), {})

    def _all_true(self, func: Any, tensor: Tensor) -> Any:
        return self._enter(Tensor.all, (tensor,), {})

    def _custom_function(self, frame: FrameType, result: Any) -> None:
        """A custom `autograd.Function` is one entry, so that its backward half is kept. The audit calls this."""
        if result is ... and not self._custom:
            given = frame.f_locals
            own: set[int] = set()
            replaced((given["args"], given["kwargs"]), Tensor, lambda tensor: own.add(id(tensor)))
            self._custom = frame, given["cls"], given["args"], given["kwargs"], own
        elif self._custom and frame is self._custom[0]:
            (_, kind, args, kwargs, _), self._custom, self.audit.paused = self._custom, None, True
            reads: list[int] = []
            read = partial(_noting, self.result, reads)
            arguments, options, made = encoded(args, read), encoded(kwargs.items(), read), tensors_in(result)
            if result is not None:
                if not made or (made[0] is not result and len(made) < len(result)):
                    raise Refusal(f"calls {kind.__name__}, which returns something other than tensors")
                if any(
                    id(each) in self._slots for each in made
                ) or not self.changed_in_place.keys().isdisjoint(reads):
                    raise Refusal(f"calls {kind.__name__} on a tensor that is changed in place")
                self._note(kind.apply, arguments, options, reads, made, _UNKNOWN)
                self.custom_entries.append(self.entries[-1])
            self.audit.paused = False

    def _within_custom_function(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Its forward half may read its arguments, and change only what it has made."""
        assert self._custom
        kind, own, tensors = self._custom[1], self._custom[4], list[Tensor]()

        def number(tensor: Tensor) -> int:
            tensors.append(tensor)
            return len(tensors) - 1

        arguments, options = encoded(args, number), encoded(kwargs.items(), number)
        call = Entry(func, arguments, options, (), (), False, False).call
        written = {
            memory_of(tensors[k]) for k in effects_of((func, arguments, options), tensors, call).writes
        }
        given = {memory_of(each) for each in tensors if id(each) in self._slots or id(each) in self.lasting}
        if written and (written & given or not written.isdisjoint(map(memory_of, self.values))):
            raise Refusal(f"calls {kind.__name__}, which changes a tensor in place")
        if any(id(each) not in own for each in tensors):
            raise Refusal(f"calls {kind.__name__}, which reads a tensor that is not among its arguments")
        result = call(tensors)
        own.update(map(id, tensors_in(result)))
        return result


_SPECIAL: dict[str, Callable[..., Any]] = {
    "__getitem__": Tape._get_item,
    "__setitem__": Tape._set_item,
    "__bool__": Tape._test,
    "_is_all_true": Tape._all_true,
    **dict.fromkeys(("cat", "concat", "concatenate"), Tape._cat),
    **dict.fromkeys(spellings.LAYERS.values(), Tape._layer),
}


def _noting(find: Callable[[Tensor], int], slots: list[int], tensor: Tensor) -> int:
    slots.append(find(tensor))
    return slots[-1]


def _check_type(tensor: Tensor) -> None:
    if type(tensor) not in _TENSORS or tensor.layout is not torch.strided or tensor.is_meta:
        raise Refusal(f"uses a {type(tensor).__name__} that is not an ordinary dense tensor")


def _is_mask_of(index: Any, tensor: Tensor) -> bool:
    return (
        isinstance(index, Tensor)
        and index.dtype is torch.bool
        and index.shape == tensor.shape
        and index.dim() > 0
    )


def _no_tensors(tensor: Tensor) -> int:
    raise Refusal(
        "writes into a buffer at places that a tensor gives",
        "Choose with torch.where, and write the whole row.",
    )


def _users_line() -> Place | None:
    frame = inspect.currentframe()
    while frame and is_library(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return frame and Place(frame.f_code.co_filename, frame.f_lineno, frame.f_globals)
