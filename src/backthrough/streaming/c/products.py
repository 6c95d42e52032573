"""A product as C: its weights in panels of columns, and a function that keeps a panel's sums in registers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from backthrough.engine.cpu.live import Floats

_LANES = 8
_PANEL = 80  # Ten vectors of sums hide a multiplication's latency, and leave AVX2 room for the operands.


class Written(NamedTuple):
    weights: Floats
    function: str  # It takes the weights, each operand, and the place of the result.


def product(name: str, matrices: Sequence[Floats], bias: Floats | None) -> Written:
    """Each matrix is (in, out), and the bias (1, out)."""
    rows = np.concatenate([*([] if bias is None else [bias]), *matrices])
    depths, width = [len(matrix) for matrix in matrices], rows.shape[1]
    if width < _LANES:
        weights, body = rows.T.ravel(), _dots(depths, width, bias is not None)
    else:
        panels = -(-width // _PANEL)
        size = min(width, -(-width // (panels * _LANES)) * _LANES)
        weights = np.concatenate([rows[:, start : start + size].ravel() for start in range(0, width, size)])
        body = _panels(depths, width // size, size, bias is not None)
        body += _panels(depths, 1, width % size, bias is not None) if width % size else []
    operands = "".join(f"const float *x{k}, " for k in range(len(depths)))
    sizes = " + ".join(map(str, depths))
    lines = [
        f"/* A product from {sizes} numbers to {width}. */",
        f"static inline void {name}(const float *w, {operands}float *y)",
        "{",
        *(f"    {line}" for line in body),
        "}\n",
    ]
    return Written(weights, "\n".join(lines))


def _panels(depths: Sequence[int], count: int, size: int, biased: bool) -> list[str]:
    each = f"for (int j = 0; j < {size}; j++)"
    lines = [f"float sum[{size}];", f"{each} sum[j] = {'w[j]' if biased else '0.0f'};"]
    lines += [f"w += {size};"] * biased
    for k, depth in enumerate(depths):
        lines += [f"for (long k = 0; k < {depth}; k++, w += {size})", f"    {each} sum[j] += x{k}[k] * w[j];"]
    lines.append(f"{each} y[j] = sum[j];")
    return [
        f"for (int panel = 0; panel < {count}; panel++, y += {size}) {{",
        *(f"    {x}" for x in lines),
        "}",
    ]


def _dots(depths: Sequence[int], width: int, biased: bool) -> list[str]:
    """A few columns cannot fill a vector, so each is a dot product with several partial sums."""
    lines = [f"float sum[{_LANES}] = {{0.0f}}, rest = {'*w++' if biased else '0.0f'};"]
    for k, depth in enumerate(depths):
        if whole := depth // _LANES * _LANES:
            lines += [
                f"for (long k = 0; k < {whole}; k += {_LANES})",
                f"    for (int j = 0; j < {_LANES}; j++) sum[j] += x{k}[k + j] * w[k + j];",
            ]
        if whole < depth:
            lines.append(f"for (long k = {whole}; k < {depth}; k++) rest += x{k}[k] * w[k];")
        lines.append(f"w += {depth};")
    lines.append(
        "y[column] = rest + (((sum[0] + sum[4]) + (sum[2] + sum[6])) + ((sum[1] + sum[5]) + (sum[3] + sum[7])));"
    )
    return [f"for (int column = 0; column < {width}; column++) {{", *(f"    {x}" for x in lines), "}"]
