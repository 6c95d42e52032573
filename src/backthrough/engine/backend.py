"""A backend runs programs on one kind of device. This file says what it must supply, and picks one for a call."""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from backthrough.engine import places, precision, torch_private
from backthrough.engine.ir.graph import Program, Unsupported
from backthrough.engine.layout import Layout, Levels
from backthrough.engine.reference import why_reference
from backthrough.extras import how_to_install

# Each of these modules has a `load()` that returns its backend, or raises if that cannot work here.
_MODULES = {"cpu": "backthrough.engine.cpu.backend", "cuda": "backthrough.engine.gpu.backend"}
_FLOAT32 = frozenset({torch.float32})
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

L = TypeVar("L", Layout, Levels, contravariant=True)


class FailedTrial(Unsupported):
    """Kernels were made for the step, but proved wrong or slow. That is always worth a warning."""

    def __str__(self) -> str:
        return f"has kernels that failed their trial: {self.args[0]}"


Way = Callable[
    [], AbstractContextManager[None]
]  # Kernels that run in this context divide their work in one way.


class Rehearsal(NamedTuple):
    """To take every path of the kernels, a trial runs so many steps and rows in each of these ways.

    The ways of one group must give the same bits.
    """

    ways: list[list[Way]]
    steps: int
    rows: int


class Saved(NamedTuple):
    """The backward pass reads these of the forward pass. `split` is what that returned beside its results."""

    arguments: Sequence[Tensor | None]
    last_states: Mapping[int, Tensor]  # at least those that the kernels carry, by their number
    tape: Tensor
    split: int


class Kernels(Protocol[L]):
    """Kernels run one program forwards and backwards, along time or up a DAG.

    Along time the arguments are (*inputs, *constants, *first states, *weights), where a state of None is zero, and
    the results are (*outputs, *last states). Up a DAG they are (x, *weights) and a table for each output.
    """

    program: Program
    machine: str  # A trial's outcome holds on any machine of this kind.
    carried: Sequence[int]  # The backward pass reads the last value of these states.

    def describe(self) -> str: ...

    def rehearsal(self, layout: L, training: bool) -> Rehearsal: ...

    def tape_size(self, layout: L) -> int: ...

    def new_tape(self, size: int) -> Tensor: ...

    def forward(
        self, layout: L, arguments: Sequence[Tensor | None], tape: Tensor | None = None
    ) -> tuple[list[Tensor], int]:
        """Return the results and a number that says how the work was split. A tape is filled for `backward`."""

    def backward(
        self, layout: L, saved: Saved, gradients: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        """Return a gradient for each argument. One that is not wanted may be None."""


class Backend(Protocol):
    def along_time(self, program: Program, device: torch.device) -> Kernels[Layout]: ...

    def up_levels(self, program: Program) -> Kernels[Levels]: ...


@cache
def backend_for(device_type: str) -> Backend | str:
    """Load the backend of a device that has one. If it cannot work here, warn once and return the reason."""
    if device_type != "cpu" and not find_spec("triton"):  # It is optional, so its absence is no fault.
        return f"GPU kernels need Triton, which comes with: {how_to_install('gpu')}"
    try:
        found: Backend | str = torch_private.MISSING or import_module(_MODULES[device_type]).load()
    except (ImportError, OSError, AttributeError, RuntimeError) as error:
        found = f"machine code cannot be generated or run here ({type(error).__name__}: {error})"
    if isinstance(found, str):
        places.warn(f"Running without the fused kernels, as {found}.")
    return found


def are_plain(tensors: Sequence[Any], types: Container[torch.dtype]) -> bool:
    """Say quickly whether these are all ordinary tensors on the CPU, of these types."""
    for tensor in tensors:  # noqa: SIM110
        if not (type(tensor) in PLAIN_TENSORS and tensor.dtype in types and tensor.is_cpu):
            return False
    return True


def why_not_fused(
    tensors: Sequence[Tensor], *, gpu: bool = False, narrow: bool = True, func: bool = False
) -> str | None:
    """Say why no kernel can serve a call on these tensors just now, or return None if one can.

    `gpu` says that the caller could use a GPU's kernels too, `narrow` that it takes bfloat16, float16 and autocast,
    and `func` that it takes `torch.func.vmap` and `grad`.
    """
    if cause := why_reference():
        return cause
    compiling = torch.compiler.is_compiling()
    if (compiling or not narrow) and torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    if not torch_private.MISSING:
        if torch_private.has_global_hooks():
            return "a hook is registered for all modules"
        if torch_private.transforms_are_active() and not (
            func
            and not compiling
            and all(t.is_cpu for t in tensors)
            and torch_private.transforms_are_vmap_or_grad()
        ):
            return "a torch.func transform or forward-mode differentiation is active"
    if not tensors:
        return torch_private.MISSING
    if not compiling and are_plain(tensors, precision.WIDE):  # This is the usual case, and a quicker test.
        return _why_no_backend("cpu")
    device, kind = tensors[0].device, tensors[0].device.type
    on_gpu = gpu and kind != "cpu" and kind in _MODULES
    if on_gpu and torch.is_autocast_enabled("cuda"):
        return "autocast is on"
    types = _FLOAT32 if on_gpu or compiling else precision.SERVED if narrow else precision.WIDE
    for tensor in tensors:
        if not (kind == "cpu" or on_gpu) or tensor.device != device:
            return f"the kernels take tensors on {device if on_gpu else 'the CPU'}, not on {tensor.device}"
        if tensor.dtype not in types:
            return f"the kernels do not take {tensor.dtype} here"
        if not compiling and type(tensor) not in PLAIN_TENSORS:
            return f"the kernels take plain tensors, not {type(tensor).__name__}"
    return None if compiling else _why_no_backend(kind)


def _why_no_backend(device_type: str) -> str | None:
    return backend if isinstance(backend := backend_for(device_type), str) else None


def floating_point(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Keep the tensors that decide whether the kernels run. Masks and indices only meet them after the prologue."""
    return [tensor for tensor in tensors if tensor.is_floating_point()]
