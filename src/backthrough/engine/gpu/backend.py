"""The GPU's backend hands out only kernels that build, and are faster than the loop, on that kind of GPU."""

from typing import NoReturn

import torch

from backthrough.engine import disk_cache
from backthrough.engine.backend import Backend, FailedTrial, Kernels
from backthrough.engine.gpu import launch, timing
from backthrough.engine.gpu.sequences import TritonKernels
from backthrough.engine.ir.graph import Program, Unsupported
from backthrough.engine.layout import Layout


class Gpu:
    def __init__(self) -> None:
        self._timed: dict[tuple[str, torch.device], TritonKernels | str] = {}

    def along_time(self, program: Program, device: torch.device) -> Kernels[Layout]:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            device, name = current()
            key = program.text(), device
            found = self._timed.get(key) or self._timed.setdefault(key, _timed(program, device, name))
        if isinstance(found, str):
            raise FailedTrial(found)
        return found

    def up_levels(self, program: Program) -> NoReturn:
        raise Unsupported("runs up a tree, and GPU kernels run only along time")


def current() -> tuple[torch.device, str]:
    """Return the current GPU, and the name of its kind."""
    return torch.device("cuda", torch.cuda.current_device()), torch.cuda.get_device_name()


def _timed(program: Program, device: torch.device, name: str) -> TritonKernels | str:
    """Return the kernels, or their fault. Raises `Unsupported` for a step that is outside the scope.

    Only a pass is kept on disk. An error or a slow run may have a cause that passes, such as another job.
    """
    machine = f"{name} {launch.VERSION}"
    key = disk_cache.key(program.text(), machine, torch.__version__)
    try:
        kernels = TritonKernels(program, device, machine)
        if disk_cache.read(key) is None:
            if fault := timing.slowness(kernels):
                return fault
            disk_cache.write(key, b"")
    except Unsupported:
        raise
    except Exception as error:
        return f"they do not build or run ({type(error).__name__}: {str(error).strip()[-300:]})"
    return kernels


def load() -> Backend:
    return Gpu()
