"""The GPU's backend hands out only kernels that have passed their trial on that kind of GPU."""

from typing import NoReturn

import torch

from backthrough.engine import disk_cache
from backthrough.engine.backend import Backend, FailedTrial, Kernels
from backthrough.engine.gpu import check, launch
from backthrough.engine.gpu.sequences import TritonKernels
from backthrough.engine.ir.graph import Program, Unsupported
from backthrough.engine.layout import Layout


class Gpu:
    def __init__(self) -> None:
        self._tried: dict[tuple[str, torch.device], TritonKernels | str] = {}

    def along_time(self, program: Program, device: torch.device) -> Kernels[Layout]:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            device, name = current()
            key = program.text(), device
            found = self._tried.get(key) or self._tried.setdefault(key, _tried(program, device, name))
        if isinstance(found, str):
            raise FailedTrial(f"has GPU kernels that failed their trial: {found}")
        return found

    def up_levels(self, program: Program) -> NoReturn:
        raise Unsupported("runs up a tree, and GPU kernels run only along time")


def current() -> tuple[torch.device, str]:
    """Return the current GPU, and the name of its kind."""
    return torch.device("cuda", torch.cuda.current_device()), torch.cuda.get_device_name()


def _tried(program: Program, device: torch.device, name: str) -> TritonKernels | str:
    """Return the kernels, or their fault. Raises `Unsupported` for a step that is outside the scope."""
    key = disk_cache.key(program.text(), name, launch.VERSION, torch.__version__)
    try:
        kernels = TritonKernels(program, device)
        if (outcome := disk_cache.read(key)) is None:
            outcome = check.fault(kernels).encode(errors="replace")
            disk_cache.write(key, outcome)
    except Unsupported:
        raise
    except Exception as error:  # A lack of memory may pass, so this outcome is not kept on disk.
        return f"they could not be tried ({type(error).__name__}: {error})"
    return outcome.decode() or kernels


def load() -> Backend:
    return Gpu()
