"""Turn generated code into a function in this process, by way of the disk cache."""

import ctypes
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import torch

from backthrough.engine import disk_cache
from backthrough.engine.cpu.codegen.builder import Module
from backthrough.engine.cpu.codegen.target import Target
from backthrough.engine.cpu.codegen.threads import ENTRY

_lock = threading.Lock()  # LLVM's global context is not safe for two threads


class Kernel:
    """`kernel.run(address of the call's array)` runs it, without the interpreter's lock."""

    def __init__(self, description: str, target: Target, emit: Callable[[], Module]) -> None:
        key = disk_cache.key(description, machine_name(target))
        with _lock:
            machine_code = disk_cache.read(key)
            if machine_code is None:
                with _without_collector():
                    machine_code = assemble(emit())
                disk_cache.write(key, machine_code)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
            self._engine.finalize_object()
            address = self._engine.get_function_address(ENTRY)
        self.run: Callable[[int], None] = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)


@contextmanager
def _without_collector() -> Iterator[None]:
    """Emitting makes so many lasting objects that the collector would search all of PyTorch's again and again."""
    if was_on := gc.isenabled():  # Otherwise another thread may have paused it, and be about to switch it on.
        gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def machine_name(target: Target) -> str:
    """Name all that decides a program's machine code, but for the engine's own source."""
    return f"{target!r} {llvmlite.__version__}"


def assemble(module: Module) -> bytes:
    """Make an object file for the module's target, which need not be this processor."""
    machine = _machine(module.target)
    module.raw.data_layout = str(machine.target_data)
    # Without this attribute LLVM splits 512-bit vectors in two on most Intel processors.
    parsed = llvm.parse_assembly(
        str(module.raw).replace(" nounwind", ' nounwind "min-legal-vector-width"="512"')
    )
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return bytes(machine.emit_object(parsed))


def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    found = llvm.Target.from_triple(target.triple)
    # The choice of relocations is the one that MCJIT can load on each family.
    reloc = "static" if target.is_x86 else "default"
    return found.create_target_machine(target.cpu, target.features, opt=2, reloc=reloc, jit=True)


def check(target: Target) -> None:
    """Raise if this process cannot generate and run machine code."""
    llvm.check_jit_execution()
    _machine(target)
    parallel_for()


@cache
def parallel_for() -> int:
    """Find `torch_parallel_for`. A second pool of threads would fight PyTorch's for the cores."""
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    # Conda keeps the library elsewhere. PyTorch has loaded it by now, so the bare name finds that copy.
    path = Path(torch.__file__).parent / "lib" / name
    library = ctypes.CDLL(str(path) if path.exists() else name)
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0
