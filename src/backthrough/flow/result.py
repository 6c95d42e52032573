"""What `gradient_flow` returns."""

import html
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from backthrough.figures import Lines, to_plotly
from backthrough.flow.curves import decay, reach
from backthrough.flow.remedies import Remedies, advise_on_layers


class GradientFlow:
    """The size of the gradient along time. Sizes are in log10, and an exact zero is −∞."""

    def __init__(
        self,
        *,
        curves: pd.DataFrame,
        inputs: pd.DataFrame,
        gates: pd.DataFrame,
        time_scales: pd.DataFrame,
        estimated: Sequence[str],
        source: str,
        remedies: Mapping[str, Remedies],
    ) -> None:
        self._curves, self._inputs, self._gates, self._time_scales = curves, inputs, gates, time_scales
        self._estimated, self._source, self._remedies = estimated, source, remedies

    def to_frame(self) -> pd.DataFrame:
        """`layer, measure, step, log10, q25, q75`: the median and the quartiles over the batch.

        For `loss` and `input` the step counts back from the end, from 0. For the others it counts on from
        the initial state, from 1. A reverse direction counts along its own way through the sequence.
        """
        return self._curves.copy()

    def inputs(self) -> pd.DataFrame:
        """`input, step, log10, q25, q75`: the gradient at each feature of the first layer's input, by lag."""
        return self._inputs.reset_index(drop=True)

    def gates(self) -> pd.DataFrame:
        """`layer, gate, mean, closed, open`: the shares of a gate's values below 0.1 and above 0.9."""
        return self._gates.copy()

    def time_scales(self) -> pd.DataFrame:
        """`layer, unit, steps`: how long a unit's memory takes to fall to 1/e along its direct path."""
        return self._time_scales.copy()

    def summary(self) -> pd.DataFrame:
        """A row for each layer.

        `decay` is the factor a step on `state`, and `half_life` the steps that halve it. `reach` is the last
        lag at which `loss` is 1% of its peak, unless `input` is lost sooner.
        The gradient "vanishes" if `state` ends below 0.01, "explodes" above 100, and otherwise "holds".
        `method` is "exact" or "estimate".
        """
        rows = []
        for layer, curves in self._curves.groupby("layer", sort=False):
            state, loss, at_input = (curves[curves["measure"] == name] for name in ("state", "loss", "input"))
            furthest = reach(loss["log10"], at_input["log10"])
            fall = decay(state["step"], state["log10"])
            method = "estimate" if layer in self._estimated else "exact"
            rows.append((layer, fall.factor, fall.half_life, furthest, fall.verdict, method))
        columns = ["layer", "decay", "half_life", "reach", "gradient", "method"]
        return pd.DataFrame(rows, columns=columns).astype({"reach": "Int64"})

    def advice(self) -> list[str]:
        """Which layers' gradients vanish or explode, and the remedy to try."""
        return advise_on_layers(self.summary(), self._curves, self._remedies)

    def plot(self) -> Any:
        """A Plotly figure with a panel for each measure and a line for each layer."""
        data = self._curves.replace(-np.inf, np.nan)
        data = data[data["log10"].notna().groupby(data["measure"]).transform("any")].copy()
        data["layer"] = data["layer"].replace({layer: f"{layer} (estimate)" for layer in self._estimated})
        chart = Lines(
            name="flow",
            title="Gradient flow",
            data=data,
            x="step",
            y="log10",
            by="layer",
            panel="measure",
            low="q25",
            high="q75",
            shared_scale=False,
            x_title="Step (loss, input: from the end)",
            y_title="log10 of the gradient",
        )
        return to_plotly(chart)

    def __repr__(self) -> str:
        table = self.summary().to_string(index=False, float_format="{:.3g}".format)
        return "\n".join([f"Gradient flow of {self._source}", table, *self.advice()])

    def _repr_html_(self) -> str:
        """In a notebook: summary, advice and chart, with the script inline so that it draws offline."""
        table = self.summary().to_html(index=False, float_format="{:.3g}".format)
        advice = "".join(f"<p>{html.escape(sentence)}</p>" for sentence in self.advice())
        advice = re.sub("`(.*?)`", r"<code>\1</code>", advice)
        return f"<p>Gradient flow of {self._source}</p>{table}{advice}{self.plot().to_html(full_html=False)}"
