"""The launcher compiles a program's passes and calls them. No address reaches one before its tensor is checked."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from backthrough.engine.cpu import pool
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.threads import Driver, Variant
from backthrough.engine.cpu.jit import Kernel, parallel_for
from backthrough.engine.cpu.schedule import Record
from backthrough.engine.ir.derive import Derivative
from backthrough.engine.ir.graph import Program

_WORK_PER_THREAD = 1 << 19  # With fewer multiplications, waking a thread costs more than it saves.


DriverKind = Callable[[Program, Derivative, Target, Variant], Driver]


def workers_for(multiplications: int) -> int:
    return max(1, min(torch.get_num_threads(), multiplications // _WORK_PER_THREAD))


class Addresses:
    """This object takes the addresses of tensors for one call, and keeps alive any copy that it has to make."""

    def __init__(self, zeros: int) -> None:
        self._zeros = zeros  # It is the address of a row of zeros that is as wide as any.
        self._alive: list[Tensor] = []

    def dense(self, tensors: Sequence[Any], sizes: Sequence[int]) -> list[int]:
        """Return each tensor's address, at which it has exactly that many floats in a row."""
        addresses = []
        for tensor, size in zip(tensors, sizes, strict=True):
            if tensor.numel() != size:
                raise RuntimeError(
                    f"Expected a tensor of {size} elements, but got shape {tuple(tensor.shape)}"
                )
            addresses.append(self._address(tensor, tensor.layout is torch.strided and tensor.is_contiguous()))
        return addresses

    def rows(
        self, tensors: Sequence[Tensor | None], lead: tuple[int, ...], widths: Sequence[int]
    ) -> list[int]:
        """List the address and the strides of each tensor of shape (*lead, width). None is read as zeros."""
        fields: list[int] = []
        for tensor, width in zip(tensors, widths, strict=True):
            if tensor is None:
                fields += self._zeros, 0, 0
                continue
            if tensor.shape != (*lead, width):
                raise RuntimeError(
                    f"Expected a tensor of shape {(*lead, width)}, but got {tuple(tensor.shape)}"
                )
            address = self._address(
                tensor, tensor.layout is torch.strided and (width == 1 or tensor.stride(-1) == 1)
            )
            strides = self._alive[-1].stride()
            fields += address, strides[0], strides[-2]
        return fields

    def _address(self, tensor: Tensor, as_it_lies: bool) -> int:
        if tensor.dtype is not torch.float32 or not tensor.is_cpu or tensor.layout is not torch.strided:
            raise RuntimeError(f"Expected a dense float32 tensor on the CPU, but got {tensor.type()}")
        if not (address := tensor.data_ptr()) and tensor.numel():
            raise RuntimeError("Expected a tensor that holds data, but its memory has been freed")
        if not as_it_lies or tensor.is_neg():
            tensor = tensor.resolve_neg().contiguous()
            address = tensor.data_ptr()
        self._alive.append(tensor)
        return address


class Launcher:
    """A launcher runs one program under one kind of driver. It compiles each variant when that is first called."""

    def __init__(self, kind: DriverKind, program: Program, derivative: Derivative, target: Target) -> None:
        self.kind, self.program, self.derivative, self.target = kind, program, derivative, target
        self.tape_width = Record(target.lanes, derivative.saved).stride
        self.weight_sizes = [rows * columns for rows, columns in program.weight_shapes]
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

    def launch(
        self,
        variant: Variant,
        workers: int,
        weights: Sequence[Tensor | None],
        d_weights: Sequence[Tensor | None],
        fields: list[int],
        addresses: Addresses,
    ) -> None:
        """Run a variant, which adds to `d_weights`. `fields` are the driver's own, and came from `addresses`."""
        driver, kernel = self.compiled(variant)
        header = addresses.dense(weights, self.weight_sizes)
        header += [0 if d is None else d.data_ptr() for d in d_weights] or [0] * len(weights)
        workspace = pool.take(driver.workspace_size(workers))
        call = array(
            "q", [parallel_for(), torch.get_num_threads(), workers, workspace.address, *header, *fields]
        )
        kernel.run(call.buffer_info()[0])
        pool.give(workspace)


def new_gradients(weights: Sequence[Any], wanted: bool) -> list[Tensor | None]:
    return [pool.zeros(weight.shape) if wanted else None for weight in weights]
