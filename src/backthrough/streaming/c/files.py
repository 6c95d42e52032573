"""Write a stream as a C file and its header."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from backthrough.streaming.c.step import StepWriter
from backthrough.streaming.c.text import array_type, function, source_and_header, struct, tables
from backthrough.streaming.checking import Sample
from backthrough.streaming.compiling import Compiled

_TEST_FLOATS = 4096  # The self-test stores about so many numbers,
_TEST_STEPS = 16  # and at least so many steps.

_DECLARATIONS = """\
#define @_INPUTS {inputs}
#define @_OUTPUTS {outputs}

{struct}

/* Go back to before the first frame. A state of zero bytes is the same. */
void $_reset($_state *s);

/* Take a frame x and fill in its output y, which may be the same array. */
void $_step($_state *s, const float *x, float *y);

/* Take so many frames, which lie one after the other, as their outputs do. */
void $_run($_state *s, const float *x, float *y, size_t steps);
"""

_FUNCTIONS = """\
void $_reset($_state *s)
{{
    unsigned char *bytes = (unsigned char *)s;
    for (size_t i = 0; i < sizeof *s; i++) bytes[i] = 0;
}}

{step}
void $_run($_state *s, const float *x, float *y, size_t steps)
{{
    for (size_t t = 0; t < steps; t++) $_step(s, x + t * @_INPUTS, y + t * @_OUTPUTS);
}}

#ifdef @_SELF_TEST
#include <stdio.h>

/* These are frames, what PyTorch made of them, and the error that is allowed at each step. */
{tables}
int main(void)
{{
    static $_state s;
    static float x[@_INPUTS], y[@_OUTPUTS];
    for (int pass = 0; pass < 2; pass++) {{
        $_reset(&s);
        for (long t = 0; t < {steps}; t++) {{
            for (long i = 0; i < @_INPUTS; i++) x[i] = $_test_x[t * {x_width} + i % {x_width}];
            $_run(&s, x, y, 1);
            for (long i = 0; i < @_OUTPUTS; i++) {{
                const float expected = $_test_y[t * {y_width} + i % {y_width}];
                if (fabsf(expected) < INFINITY && !(fabsf(y[i] - expected) <= $_test_allowed[t])) {{
                    printf("$: output %ld of step %ld is %g, and not %g\\n", i, t, (double)y[i], (double)expected);
                    return 1;
                }}
            }}
        }}
    }}
    printf("$: {steps} steps agree with PyTorch\\n");
    return 0;
}}
#endif
"""


def c_files(
    path: Path, step: Compiled, streams: int, samples: Sequence[Sample], notes: Sequence[str]
) -> dict[Path, bytes]:
    writer, (frame, output) = StepWriter(step.program, step.weights), step.shapes(streams)
    (x_width,), (y_width,) = step.program.signature.inputs, step.program.output_widths
    facts = [
        f"x       {array_type('float', frame)}, a frame",
        f"y       {array_type('float', output)}, its output",
        f"weights {sum(table.nbytes for table in writer.tables.values()):,} bytes, constant",
        f"state   {4 * streams * max(writer.state_floats, 1):,} bytes where a long has four",
        f"stack   about {4 * (sum(writer.locals.values()) + (streams > 1) * streams * y_width):,} bytes",
        f"work    {streams * writer.operations:,} operations a step, with an activation as one",
    ]
    fields, head = writer.fields or ["float unused;"], "void $_step($_state *s, const float *x, float *y)"
    if streams == 1:
        types, code = struct(fields, "$_state"), writer.function(head)
    else:
        types = f"{struct(fields, '$_stream')}\n\n{struct([f'$_stream streams[{streams}];'], '$_state')}"
        body = [
            "float frames[@_OUTPUTS];",
            f"for (long b = 0; b < {streams}; b++)",
            f"    $_advance(&s->streams[b], x + b * {x_width}, frames + b * {y_width});",
            "for (long i = 0; i < @_OUTPUTS; i++) y[i] = frames[i];",
        ]
        code = writer.function("static void $_advance($_stream *s, const float *x, float *y)")
        code += "\n" + function(head, body)
    x, y, allowed = (each[:, 0] for each in max(samples, key=lambda sample: np.isfinite(sample.y).mean()))
    steps = min(len(x), max(_TEST_STEPS, _TEST_FLOATS // (x_width + y_width)))
    stored = tables({"$_test_x": x[:steps], "$_test_y": y[:steps], "$_test_allowed": allowed[:steps, 0]})
    rest = _FUNCTIONS.format(step=code, tables=stored, steps=steps, x_width=x_width, y_width=y_width)
    declarations = _DECLARATIONS.format(inputs=streams * x_width, outputs=streams * y_width, struct=types)
    return source_and_header(
        path, facts, notes, declarations, [*writer.functions, tables(writer.tables), rest]
    )
