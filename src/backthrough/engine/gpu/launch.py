"""Hand a kernel's text to Triton, and start it. No other file imports Triton."""

import hashlib
import linecache
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from backthrough.engine.gpu.text import Source

VERSION: str = triton.__version__


def options(source: Source) -> dict[str, Any]:
    # Without fused multiply-adds, a value that is computed twice has the same bits both times.
    return {"num_warps": source.warps, "num_stages": 1, "enable_fp_fusion": False}


@cache
def jitted(text: str, parameters: tuple[str, ...]) -> Any:
    """Make Triton's function. It is specialised on no argument, so the binary that was checked serves every call."""
    name = f"<backthrough {hashlib.sha256(text.encode()).hexdigest()}>"
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name  # Triton reads the source.
    names = {"__name__": __name__, "tl": tl, "libdevice": libdevice}
    exec(compile(text, name, "exec"), names)
    return triton.jit(
        names["kernel"], do_not_specialize=parameters, do_not_specialize_on_alignment=parameters
    )


def launch(source: Source, batch: int, arguments: Sequence[Tensor | int]) -> None:
    programs = -(-batch * source.units // source.lanes)
    with torch.cuda.device_of(arguments[0]):
        jitted(source.text, tuple(source.parameters))[(programs,)](*arguments, **options(source))
