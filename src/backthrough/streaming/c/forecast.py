"""Write a model of one window as a C file and its header. The layer computes in floats, and the rest in doubles."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from backthrough.engine.cpu.live import Floats
from backthrough.engine.ir.graph import Program
from backthrough.streaming.c.step import StepWriter
from backthrough.streaming.c.text import array_type, function, source_and_header, struct, tables

_SELF_TEST = """\
#ifdef @_SELF_TEST
#include <stdio.h>

/* These are a window, what PyTorch made of it, and the error that is allowed. */
{tables}
int main(void)
{{
    static double y[{count}];
    $_forecast({arguments});
    for (long i = 0; i < {count}; i++)
        if ($_test_y[i] == $_test_y[i] && !(fabs(y[i] - $_test_y[i]) <= $_test_allowed[i])) {{
            printf("$: output %ld is %g, and not %g\\n", i, y[i], $_test_y[i]);
            return 1;
        }}
    printf("$: {count} outputs agree with PyTorch\\n");
    return 0;
}}
#endif
"""


class Parts(NamedTuple):
    """`before` reads the window, `layer` each step that it makes, and `after` the window and the last output."""

    before: tuple[Program, list[Floats]]
    layer: tuple[Program, list[Floats]]
    after: tuple[Program, list[Floats]]


def forecast_files(
    path: Path,
    parts: Parts,
    example: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    allowed: Tensor,
    notes: Sequence[str],
) -> dict[Path, bytes]:
    before, layer, after = writers = [
        StepWriter(program, weights, f"$_{name}") for name, (program, weights) in parts._asdict().items()
    ]
    (window,), (features,), (read,) = (part.signature.inputs for part, _ in parts)
    made, count = before.program.outputs[0].width, allowed.numel()
    ports = [*(f"const double *{name}" for name in example), *(f"double *{name}" for name in expected)]
    head = f"void $_forecast({', '.join(ports)})"
    body = [
        f"double window[{read}], steps[{made}], outputs[{count}];",
        f"float x[{features}], h[{read - window}];",
        "$_state s;",
        "for (size_t i = 0; i < sizeof s; i++) ((unsigned char *)&s)[i] = 0;",
        *(
            f"for (long i = 0; i < {n}; i++) window[{at} + i] = {name}[i];"
            for name, at, n in _places(example)
        ),
        "$_before(window, steps);",
        f"for (long t = 0; t < {made // features}; t++) {{",
        f"    for (long i = 0; i < {features}; i++) x[i] = (float)steps[t * {features} + i];",
        "    $_layer(&s, x, h);",
        "}",
        f"for (long i = 0; i < {read - window}; i++) window[{window} + i] = (double)h[i];",
        "$_after(window, outputs);",
        *(
            f"for (long i = 0; i < {n}; i++) {name}[i] = outputs[{at} + i];"
            for name, at, n in _places(expected)
        ),
    ]
    stored = {"$_test_x": _joined(example), "$_test_y": _joined(expected), "$_test_allowed": allowed.numpy()}
    arguments = [f"$_test_x + {at}" for _, at, _ in _places(example)] + [
        f"y + {at}" for _, at, _ in _places(expected)
    ]
    code = [
        *(text for writer in writers for text in (*writer.functions, tables(writer.tables))),
        struct(layer.fields, "$_state") + "\n",
        before.function("static void $_before(const double *x, double *y)"),
        layer.function("static void $_layer($_state *s, const float *x, float *y)"),
        after.function("static void $_after(const double *x, double *y)"),
        function(head, body),
        _SELF_TEST.format(tables=tables(stored), count=count, arguments=", ".join(arguments)),
    ]
    doubles = read + made + count + sum([*before.locals.values(), *after.locals.values()])
    operations = before.operations + made // features * layer.operations + after.operations
    facts = [
        *(
            f"{name:9} {array_type('double', each.shape or [1])}"
            for name, each in {**example, **expected}.items()
        ),
        f"weights   {sum(table.nbytes for writer in writers for table in writer.tables.values()):,} bytes, constant",
        f"stack     at most about {8 * doubles + 4 * (sum(layer.locals.values()) + layer.state_floats):,} bytes",
        f"work      {operations:,} operations, with an activation as one",
    ]
    return source_and_header(path, facts, notes, f"/* Forecast from one window. */\n{head};\n", code)


def _places(named: Mapping[str, Tensor]) -> Iterator[tuple[str, int, int]]:
    """Give each name with its start and its size, where all lie one after the other."""
    sizes = [each.numel() for each in named.values()]
    return zip(named, accumulate(sizes, initial=0), sizes, strict=False)


def _joined(named: Mapping[str, Tensor]) -> Floats:
    return torch.cat([each.flatten() for each in named.values()]).numpy()
