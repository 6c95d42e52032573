"""A product as C: its weights, and a function whose loops any compiler can vectorise."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from backthrough.engine.cpu.live import Floats

_LANES = 8
_ROWS = 4  # One pass over the result adds so many rows, whose factors stay in registers.
_SPELT_OUT = (
    4  # So few passes are written one by one, as a compiler would vectorise a loop over them, and badly.
)


class Written(NamedTuple):
    weights: Floats
    function: str  # It takes the weights, each operand, and the place of the result.


def product(name: str, real: str, matrices: Sequence[Floats], bias: Floats | None) -> Written:
    """Each matrix is (in, out), and the bias (1, out)."""
    rows = np.concatenate([*([] if bias is None else [bias]), *matrices])
    depths, width = [len(matrix) for matrix in matrices], rows.shape[1]
    write, weights = (_dots, rows.T) if width < _LANES else (_passes, rows)
    operands = "".join(f"const {real} *x{k}, " for k in range(len(depths)))
    lines = [
        f"/* A product from {' + '.join(map(str, depths))} numbers to {width}. */",
        f"static inline void {name}(const {real} *w, {operands}{real} *y)",
        "{",
        *(f"    {line}" for line in write(depths, width, bias is not None, real)),
        "}\n",
    ]
    return Written(weights.ravel(), "\n".join(lines))


def _passes(depths: Sequence[int], width: int, biased: bool, real: str) -> list[str]:
    """Each pass is a loop along the result with no loop inside it, which is the form that all compilers vectorise."""
    lines: list[str] = []

    def one_pass(factors: Sequence[str], first: bool) -> list[str]:
        bias = first and biased
        terms = ["w[j]"] * bias + [f"f{k} * w[{(k + bias) * width} + j]" for k in range(len(factors))]
        return [
            f"    const {real} {', '.join(f'f{k} = {factor}' for k, factor in enumerate(factors))};",
            f"    for (long j = 0; j < {width}; j++)",
            f"        y[j] {'=' if first else '+='} {' + '.join(terms).replace('[0 + j', '[j')};",
            f"    w += {len(terms) * width};",
            "}",
        ]

    for k, depth in enumerate(depths):
        start = 0
        while start < depth:
            if lines and (passes := (depth - start) // _ROWS) > _SPELT_OUT:
                stop = start + passes * _ROWS
                lines.append(f"for (long k = {start}; k < {stop}; k += {_ROWS}) {{")
                lines += one_pass([f"x{k}[k + {row}]" for row in range(_ROWS)], first=False)
            else:
                stop = min(start + _ROWS, depth)
                lines += ["{", *one_pass([f"x{k}[{row}]" for row in range(start, stop)], first=not lines)]
            start = stop
    return lines


def _dots(depths: Sequence[int], width: int, biased: bool, real: str) -> list[str]:
    """A few columns cannot fill a vector, so each is a dot product with several partial sums."""
    lines = [f"{real} sum[{_LANES}] = {{0}}, rest = {'*w++' if biased else 0};"]
    for k, depth in enumerate(depths):
        if whole := depth // _LANES * _LANES:
            lines += [
                f"for (long k = 0; k < {whole}; k += {_LANES})",
                f"    for (int j = 0; j < {_LANES}; j++) sum[j] += x{k}[k + j] * w[k + j];",
            ]
        if whole < depth:
            lines.append(f"for (long k = {whole}; k < {depth}; k++) rest += x{k}[k] * w[k];")
        lines.append(f"w += {depth};")
    halves = "((sum[0] + sum[4]) + (sum[2] + sum[6])) + ((sum[1] + sum[5]) + (sum[3] + sum[7]))"
    lines.append(f"y[column] = rest + ({halves});")
    return [f"for (int column = 0; column < {width}; column++) {{", *(f"    {x}" for x in lines), "}"]
