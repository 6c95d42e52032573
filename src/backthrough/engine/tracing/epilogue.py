"""PyTorch runs, after the loop, whatever a step only puts out and the compiler does not support.

That is work across the batch, such as a mean loss or `finished.all()`, and any other operator.
"""

from typing import NamedTuple

from torch import Tensor

from backthrough.engine.tracing.calls import Call, Ref
from backthrough.engine.tracing.running import run, run_for_all_steps


class Epilogue(NamedTuple):
    """An epilogue makes the step's `outputs` from its tensors and the kernels' outputs."""

    calls: list[Call]
    outputs: list[Ref]

    def __call__(self, known: dict[Ref, Tensor], series: dict[Ref, Tensor]) -> list[Tensor]:
        run([call for call in self.calls if not call.results[0].varies], known)
        calls = [call for call in self.calls if call.results[0].varies]
        made = run_for_all_steps(calls, known, series, [ref for ref in self.outputs if ref not in series])
        return [made[ref] if ref in made else series[ref] for ref in self.outputs]
