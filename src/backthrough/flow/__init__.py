"""How far the gradient travels through time, and what to change.

`capture` runs a model once and keeps what its recurrent layers saw. `scans` does so for `bt.scan`.
`wiring` finds the calls that form a loop, and `replay` steps through each call again in float64. `jacobians`,
`loops`, `gates` and `backward` take the measures, and `remedies` says what to try. `watch` does the same, more
cheaply, around a fit, and `charts` and `advice` turn its record into a report.
"""

from backthrough.flow.advice import advise
from backthrough.flow.charts import section
from backthrough.flow.measure import gradient_flow
from backthrough.flow.result import GradientFlow
from backthrough.flow.watch import FlowWatch, Probe

__all__ = ["FlowWatch", "GradientFlow", "Probe", "advise", "gradient_flow", "section"]
