"""Put a stream's C file and its header together."""

import re
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from backthrough.engine.cpu.live import Floats
from backthrough.errors import InputError
from backthrough.streaming.c.arithmetic import helpers, literal
from backthrough.streaming.c.step import StepWriter
from backthrough.streaming.checking import Sample
from backthrough.streaming.compiling import Compiled
from backthrough.version import __version__

_TEST_FLOATS, _TEST_STEPS = (
    4096,
    16,
)  # The self-test stores about so many numbers, and at least so many steps.
_SYSTEM_HEADERS = {"math", "stddef", "stdio"}  # A header of such a name could hide the system's.

_HEADER = """\
/* {name}.h: a model that takes one frame at a time, written by Backthrough {version}.
 *
{about}
 */
#ifndef {NAME}_H_INCLUDED
#define {NAME}_H_INCLUDED

#include <stddef.h>

#define {NAME}_INPUTS {inputs}
#define {NAME}_OUTPUTS {outputs}

#ifdef __cplusplus
extern "C" {{
#endif

{struct}

/* Go back to before the first frame. A state of zero bytes is the same. */
void $_reset($_state *s);

/* Take a frame x and fill in its output y, which may be the same array. */
void $_step($_state *s, const float *x, float *y);

/* Take so many frames, which lie one after the other, as their outputs do. */
void $_run($_state *s, const float *x, float *y, size_t steps);

#ifdef __cplusplus
}}
#endif

#endif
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
    for (size_t t = 0; t < steps; t++) $_step(s, x + t * {NAME}_INPUTS, y + t * {NAME}_OUTPUTS);
}}

#ifdef {NAME}_SELF_TEST
#include <stdio.h>

/* These are frames, what PyTorch made of them, and the error that is allowed at each step. */
{tables}
int main(void)
{{
    static $_state s;
    static float x[{NAME}_INPUTS], y[{NAME}_OUTPUTS];
    for (int pass = 0; pass < 2; pass++) {{
        $_reset(&s);
        for (long t = 0; t < {steps}; t++) {{
            for (long i = 0; i < {NAME}_INPUTS; i++) x[i] = $_test_x[t * {x_width} + i % {x_width}];
            $_run(&s, x, y, 1);
            for (long i = 0; i < {NAME}_OUTPUTS; i++) {{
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
    name = re.sub("[-. ]", "_", path.stem)
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) or name.lower() in _SYSTEM_HEADERS:
        raise InputError(
            f"The names in a C file start with its own, so {path.name!r} will not do. Use ASCII letters, digits and "
            "underscores, with a letter first, and not the name of one of C's headers."
        )
    writer, (frame, output) = StepWriter(step.program, step.weights), step.shapes(streams)
    (x_width,), (y_width,) = step.program.signature.inputs, step.program.output_widths
    about = [
        f"x       {_shape(frame)}",
        f"y       {_shape(output)}",
        f"weights {4 * sum(table.size for table in writer.tables.values()):,} bytes, constant",
        f"state   {4 * streams * max(writer.state_floats, 1):,} bytes where a long has four",
        f"stack   about {4 * sum(writer.locals.values()):,} bytes",
        f"work    {streams * writer.operations:,} operations a step, with an activation as one",
        *(
            line
            for note in notes
            for line in ["", *textwrap.wrap(_as_comment(note), 110, break_long_words=False)]
        ),
        "",
        f"Compile the C file with -D{name.upper()}_SELF_TEST for a program that checks it against PyTorch's outputs.",
    ]
    fields = writer.fields or ["float unused;"]
    if streams == 1:
        struct = _struct(fields, "$_state")
        function = _function("void $_step($_state *s, const float *x, float *y)", writer.body)
    else:
        struct = f"{_struct(fields, '$_stream')}\n\n{_struct([f'$_stream streams[{streams}];'], '$_state')}"
        each = f"$_advance(&s->streams[b], x + b * {x_width}, frames + b * {y_width});"
        body = [f"float frames[{streams * y_width}];", f"for (long b = 0; b < {streams}; b++) {each}"]
        body.append(f"for (long i = 0; i < {streams * y_width}; i++) y[i] = frames[i];")
        function = _function("static void $_advance($_stream *s, const float *x, float *y)", writer.body)
        function += "\n" + _function("void $_step($_state *s, const float *x, float *y)", body)
    x, y, allowed = (each[:, 0] for each in max(samples, key=lambda sample: np.isfinite(sample.y).sum()))
    steps = min(len(x), max(_TEST_STEPS, _TEST_FLOATS // (x_width + y_width)))
    stored = {"$_test_x": x[:steps], "$_test_y": y[:steps], "$_test_allowed": allowed[:steps, 0]}
    sizes = {"NAME": name.upper(), "steps": steps, "x_width": x_width, "y_width": y_width}
    parts = [
        f'/* The header describes this model. */\n#include "{path.stem}.h"\n\n#include <math.h>\n',
        *helpers(f"$_table {function}"),
        *writer.functions,
        *(_table(*each) for each in writer.tables.items()),
        _FUNCTIONS.format(step=function, tables="\n".join(_table(*each) for each in stored.items()), **sizes),
    ]
    header = _HEADER.format(
        name=path.stem,
        version=__version__,
        about="\n".join(f" * {line}".rstrip() for line in about),
        inputs=streams * x_width,
        outputs=streams * y_width,
        struct=struct,
        **sizes,
    )
    texts = {path: "\n".join(parts), path.with_suffix(".h"): header}
    return {place: text.replace("$", name).encode("ascii") for place, text in texts.items()}


def _as_comment(text: str) -> str:
    """Escape all that could end a comment, open one, join lines, or stand for the file's name."""
    plain = text.encode("unicode_escape").decode("ascii")
    return re.sub(r"[$*]|\?(?=\?)|\\(?=\s|$)", lambda found: f"\\x{ord(found[0]):02x}", plain)


def _shape(shape: Sequence[int]) -> str:
    return "float" + "".join(f"[{size}]" for size in shape)


def _struct(fields: Iterable[str], name: str) -> str:
    return "\n".join(["typedef struct {", *(f"    {field}" for field in fields), f"}} {name};"])


def _function(head: str, body: Iterable[str]) -> str:
    return "\n".join([head, "{", *(f"    {line}" for line in body), "}\n"])


def _table(name: str, values: Floats) -> str:
    numbers = list(map(literal, values.ravel().tolist()))
    rows = (", ".join(numbers[start : start + 8]) for start in range(0, len(numbers), 8))
    return f"$_table {name}[{len(numbers)}] = {{\n    " + ",\n    ".join(rows) + "\n};\n"
