"""Compare the first steps of a capture with Python's own, once. The kernels' trial sees only the tape."""

from collections.abc import Callable, Container, Iterator
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from backthrough.engine.reference import reference
from backthrough.engine.tracing.calls import replaced
from backthrough.loops.objects import Scene
from backthrough.loops.recipe import Recipe
from backthrough.loops.sequences import Sequence
from backthrough.loops.symbolic.audit import Reach
from backthrough.loops.symbolic.bystanders import Bystanders
from backthrough.loops.symbolic.forms import items_of
from backthrough.loops.symbolic.heap import VALUES, Heap
from backthrough.loops.symbolic.numbers import NUMBERS
from backthrough.loops.symbolic.stops import Refusal

_STEPS = 4
_TOLERANCE = 1e-3  # of a tensor's largest value, or `_ROUNDINGS` of its type if that is more
_ROUNDINGS = 16


class _Twins(TorchFunctionMode):
    """Within this, PyTorch gets a twin for each of the user's tensors that needs a gradient or is written into.

    So no write has to be undone, and no gradient meets the user's graph or hooks.
    """

    def __init__(
        self,
        users: Container[int],
        written: Container[int],
        leaves: dict[int, Tensor],
        bystanders: Bystanders,
    ) -> None:
        self.users, self.written, self.leaves, self.bystanders = users, written, leaves, bystanders
        self.copies: dict[int, Tensor] = {}

    def twin(self, tensor: Tensor) -> Tensor:
        if (at := id(tensor)) not in self.users:
            return tensor
        if tensor.requires_grad and at not in self.leaves:
            self.leaves[at] = tensor.detach().requires_grad_()
        if at in self.written and at not in self.copies:
            with torch.enable_grad():
                self.copies[at] = self.leaves.get(at, tensor).clone()
        return self.copies.get(at, self.leaves.get(at, tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.bystanders.aside():
            if func.__name__ != "__get__" or func.__self__.__name__ != "is_leaf":
                args, kwargs = replaced((args, kwargs), Tensor, self.twin)
            return func(*args, **(kwargs or {}))


def check_against_python(
    recipe: Recipe,
    scene: Scene,
    function: FunctionType,
    sequence: Sequence,
    start: int,
    reach: Reach,
    rewind: Callable[[], None],
) -> None:
    """Take a few steps each way, and undo them. Raises a `Refusal` unless their values and gradients agree."""
    try:
        heap = Heap(function, sequence.sources(), reach, {}, set())
    except Refusal:  # This search also enters the lists that grow, whose earlier items may be anything.
        return
    written = {id(tensor): tensor for tensor in map(scene.objects.__getitem__, recipe.written)}
    users, leaves = {*heap.seen, *map(id, scene.objects)}, dict[int, Tensor]()

    def by_tape() -> None:
        states, columns = recipe.pure.unrolled(recipe.pure.arguments(scene.objects, _STEPS), _STEPS)
        recipe.ending.apply(
            scene, _STEPS, states, list(map(torch.stack, columns)), lambda k, _, count: columns[k][:count]
        )

    def by_python() -> None:
        for at in range(start, start + _STEPS):
            function(sequence.at(at))

    def left_by(work: Callable[[], None]) -> tuple[_Twins, list[Any]]:
        rewind()
        try:
            with reference(), _Twins(users, written, leaves, heap.bystanders) as twins:
                heap.bystanders.begin_own()
                try:
                    work()
                finally:
                    heap.bystanders.end_own()
            return twins, [torch.get_rng_state(), *(holder.read() for holder in heap.holders)]
        finally:
            heap.undo().check_undisturbed()

    (ours, found), (theirs, expected) = left_by(by_tape), left_by(by_python)
    pairs = [(ours.twin(a), theirs.twin(b)) for a, b in _tensors(found, expected, set())]
    for before in written.values():  # What is left of an empty buffer must not set the scale.
        a, b = ours.twin(before), theirs.twin(before)
        changed = (a != before) | (b != before)
        pairs.append((a[changed], b[changed]))
    if not all(_close(a.detach(), b.detach()) for a, b in pairs):
        raise _differs("leaves other values")
    # No mode sees a custom function's arguments, so a first state may reach one without its twin.
    unseen = {id(scene.objects[number]) for number, _ in recipe.pure.states if recipe.customs}
    sources = [leaf for at, leaf in leaves.items() if at not in unseen]
    if torch.is_grad_enabled() and sources:
        gradients = [_gradients(results, sources) for results in zip(*pairs, strict=True)]
        # A gradient that cancels to nothing is left with the rounding errors of the others.
        floor = _TOLERANCE * max(map(_largest, gradients[1]))
        if not all(_close(a, b, floor) for a, b in zip(*gradients, strict=True)):
            raise _differs("gives other gradients")


def _differs(how: str) -> Refusal:
    return Refusal(f"{how} than its capture does", "That is a fault of Backthrough, so please report it.")


def _tensors(ours: Any, theirs: Any, met: set[tuple[int, int]]) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair the tensors of two values, which must be equal in all else."""
    if ours is theirs or (id(ours), id(theirs)) in met:
        return
    met.add((id(ours), id(theirs)))
    if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
        yield ours, theirs
    elif type(ours) is not type(theirs):
        raise _differs("leaves other values")
    elif type(ours) in VALUES or type(ours) in NUMBERS:
        if repr(ours) != repr(theirs):
            raise _differs("leaves other values")
    else:
        a, b = (each if type(each) is dict else items_of(each) for each in (ours, theirs))
        if a.keys() != b.keys():
            raise _differs("leaves other values")
        for key in a:
            yield from _tensors(a[key], b[key], met)


def _gradients(results: tuple[Tensor, ...], sources: list[Tensor]) -> tuple[Tensor, ...]:
    """Each element of each result has a weight of its own, and no random number is drawn."""
    roots = {k: each for k, each in enumerate(results) if each.requires_grad}
    if not roots:
        return tuple(map(torch.zeros_like, sources))
    seeds = [
        (torch.arange(each.numel()) + k / 3).cos().view(each.shape).to(each) for k, each in roots.items()
    ]
    return torch.autograd.grad([*roots.values()], sources, seeds, retain_graph=True, materialize_grads=True)


def _largest(tensor: Tensor) -> float:
    return float(tensor.detach().abs().nan_to_num(0, 0).max()) if tensor.numel() else 0


def _close(ours: Tensor, theirs: Tensor, floor: float = 0) -> bool:
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    if not (theirs.is_floating_point() or theirs.is_complex()):
        return torch.equal(ours, theirs)
    share = max(_TOLERANCE, _ROUNDINGS * torch.finfo(theirs.dtype).eps)
    return torch.allclose(ours, theirs, 0, share * max(_largest(theirs), floor), equal_nan=True)
