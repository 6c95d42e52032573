"""The launcher compiles a program's passes and calls them. No address reaches one before its tensor is checked."""

import math
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.cpu import pool, staging
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.team import Order
from backthrough.engine.cpu.codegen.threads import Driver, Header, Variant
from backthrough.engine.cpu.jit import Kernel, parallel_for
from backthrough.engine.cpu.schedule import Record
from backthrough.engine.ir.derive import Derivative
from backthrough.engine.ir.graph import Program

_WORK_PER_THREAD = 1 << 19  # With fewer multiplications, waking a thread costs more than it saves.
_WORKSPACE = int(Header.WORKSPACE)

Tensors = Sequence[Tensor | None]
DriverKind = Callable[[Program, Derivative, Target, Variant], Driver]


def workers_for(multiplications: int) -> int:
    return max(1, min(torch.get_num_threads(), multiplications // _WORK_PER_THREAD))


class Launcher:
    """A launcher runs one program under one kind of driver. It compiles each variant when that is first called."""

    def __init__(self, kind: DriverKind, program: Program, derivative: Derivative, target: Target) -> None:
        self.kind, self.program, self.derivative, self.target = kind, program, derivative, target
        self.tape_width = Record(target.lanes, derivative.saved).stride
        self.weight_sizes = [rows * columns for rows, columns in program.weight_shapes]
        widest = max(width for widths in (*program.signature, program.output_widths) for width in widths)
        # The row is also read as one integer.
        self.zeros = torch.zeros(max(widest, 2), dtype=program.dtype, device="cpu")
        self._variants: dict[Variant, tuple[Driver, Kernel]] = {}

    def driver(self, variant: Variant) -> Driver:
        return self.kind(self.program, self.derivative, self.target, variant)

    def compiled(self, variant: Variant) -> tuple[Driver, Kernel]:
        if variant not in self._variants:
            driver = self.driver(variant)
            kernel = Kernel(
                f"{type(driver).__name__} {variant}\n{self.program.text()}", self.target, driver.emit
            )
            self._variants.setdefault(variant, (driver, kernel))
        return self._variants[variant]


class Call:
    """A call is a kernel with all of its fields but the addresses, and serves any tensors of the same `forms`.

    It is built on a list of tensors, which are checked and given their fields in turn: the weights and their
    gradients first, and then the driver's own.
    """

    def __init__(
        self, launcher: Launcher, variant: Variant, threads: int, workers: int, tensors: Tensors
    ) -> None:
        driver, self._kernel = launcher.compiled(variant)
        self.variant, self.workers, self._workspace_size = variant, workers, driver.workspace_size(workers)
        staged = staging.current.get()
        threads, order = (staging.THREADS, staged.order) if staged else (threads, Order.AT_ONCE)
        self.threads, self._fields = threads, array("q", [parallel_for(), threads, workers, 0, order])
        self._slots: list[tuple[int, int]] = []  # a field, and the tensor whose address it takes
        self._copied: list[int] = []  # These tensors do not lie as a kernel reads them.
        self._samples: Iterator[tuple[int, Tensor | None]] = enumerate(tensors)
        self._zeros, self._dtype = launcher.zeros, launcher.program.dtype
        self.dense(launcher.weight_sizes * 2)

    def numbers(self, *numbers: int) -> None:
        self._fields.extend(numbers)

    def dense(self, sizes: Sequence[int]) -> None:
        """Add the address of each next tensor, at which it has exactly that many floats in a row. None gets null."""
        for size, (index, tensor) in zip(sizes, self._samples, strict=False):
            if tensor is None:
                self._fields.append(0)
            elif tensor.numel() != size:
                raise RuntimeError(
                    f"Expected a tensor of {size} elements, but got shape {tuple(tensor.shape)}"
                )
            else:
                self._address(index, tensor, Tensor.is_contiguous)

    def rows(self, lead: tuple[int, ...], widths: Sequence[int]) -> None:
        """Add the address and the strides of each next tensor, of shape (*lead, width). None is read as zeros."""
        for width, (index, tensor) in zip(widths, self._samples, strict=False):
            if tensor is None:
                self.numbers(self._zeros.data_ptr(), 0, 0)
            elif tensor.shape != (*lead, width):
                raise RuntimeError(
                    f"Expected a tensor of shape {(*lead, width)}, but got {tuple(tensor.shape)}"
                )
            elif self._address(index, tensor, _has_dense_rows):
                strides = tensor.stride()
                self.numbers(strides[0], strides[-2])
            else:
                self.numbers(math.prod(lead[1:]) * width, width)

    def finished(self) -> "Call":
        """Let go of the tensors that the call was built on."""
        assert next(self._samples, None) is None, "A tensor has no field."
        self._samples = iter(())
        return self

    def run(self, tensors: list[Any]) -> None:
        for index in self._copied:
            _memory_of(tensors[index])
            tensors[index] = tensors[index].resolve_neg().clone(memory_format=torch.contiguous_format)
        fields = self._fields[:]
        for slot, index in self._slots:
            fields[slot] = tensors[index].data_ptr() or _memory_of(tensors[index])
        workspace = pool.take(self._workspace_size, self._dtype)
        fields[_WORKSPACE] = workspace.address
        self._kernel.run(fields.buffer_info()[0])
        pool.give(workspace)

    def _address(self, index: int, tensor: Tensor, lies_well: Callable[[Tensor], bool]) -> bool:
        """Add a field for the tensor's address, and say whether it is read as it lies."""
        if tensor.dtype is not self._dtype or not tensor.is_cpu or tensor.layout is not torch.strided:
            raise RuntimeError(f"Expected a dense {self._dtype} tensor on the CPU, but got {tensor.type()}")
        self._slots.append((len(self._fields), index))
        self._fields.append(0)
        if not (as_it_lies := lies_well(tensor) and not tensor.is_neg()):
            self._copied.append(index)
        return as_it_lies


def forms(tensors: Tensors) -> list[Hashable]:
    """Describe what a `Call` has checked of these tensors. Their layout is left out, as no other has an address."""
    return [t is None or (t.shape, t.stride(), t.dtype, t.is_cpu, t.is_neg()) for t in tensors]


def _has_dense_rows(tensor: Tensor) -> bool:
    return tensor.stride()[-1] == 1 or tensor.shape[-1] == 1


def _memory_of(tensor: Tensor) -> int:
    if not (address := tensor.data_ptr()) and tensor.numel():
        raise RuntimeError("Expected a tensor that holds data, but its memory has been freed")
    return address


def new_gradients(weights: Sequence[Any], wanted: bool) -> list[Tensor | None]:
    return [pool.zeros(weight.shape, weight.dtype) if wanted else None for weight in weights]
