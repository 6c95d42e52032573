"""The pieces of any C file that we write. In all of them, `$` stands for the file's name and `@` for its capitals."""

import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from backthrough.engine.cpu.live import Floats
from backthrough.errors import InputError
from backthrough.streaming.c.arithmetic import helpers, literal
from backthrough.version import __version__

# Under -I, a header of such a name would hide the system's. The last row is included by those of C99.
_SYSTEM_HEADERS = re.compile(
    "assert|complex|ctype|errno|fenv|float|inttypes|iso646|limits|locale|math|setjmp|signal|stdarg|stdbool|stddef|"
    "stdint|stdio|stdlib|string|tgmath|time|wchar|wctype|"
    "alloca|endian|features|newlib|strings|unistd",
    re.IGNORECASE,
)

_HEADER = """\
/* {stem}.h was written by Backthrough {version}.
 *
{about}
 *
 * Compile the C file with -D@_SELF_TEST for a program that checks it against PyTorch's outputs.
 */
#ifndef @_H_INCLUDED
#define @_H_INCLUDED

#include <stddef.h>

#ifdef __cplusplus
extern "C" {{
#endif

{declarations}
#ifdef __cplusplus
}}
#endif

#endif
"""


def source_and_header(
    path: Path, facts: Sequence[str], notes: Sequence[str], declarations: str, parts: Sequence[str]
) -> dict[Path, bytes]:
    """The header's comment has the lines of `facts`, and then the `notes`, which may hold any text."""
    name = re.sub("[-. ]", "_", path.stem)
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]*", name) or _SYSTEM_HEADERS.fullmatch(name):
        raise InputError(
            f"The names in a C file start with its own, so {path.name!r} will not do. Use ASCII letters, digits and "
            "underscores, with a letter first, and not the name of one of C's headers."
        )
    paragraphs = (textwrap.wrap(_as_comment(note), 110, break_long_words=False) for note in notes)
    lines = [*facts, *(line for paragraph in paragraphs for line in ["", *paragraph])]
    about = "\n".join(f" * {line}".rstrip() for line in lines)
    header = _HEADER.format(stem=path.stem, version=__version__, about=about, declarations=declarations)
    opening = f'/* The header describes this model. */\n#include "{path.stem}.h"\n\n#include <math.h>\n'
    texts = {path: "\n".join([opening, *helpers("".join(parts)), *parts]), path.with_suffix(".h"): header}
    return {
        place: text.replace("$", name).replace("@", name.upper()).encode("ascii")
        for place, text in texts.items()
    }


def _as_comment(text: str) -> str:
    """Escape all that could end a comment, open one, join lines, or stand for the file's name."""
    plain = text.encode("unicode_escape").decode("ascii")
    return re.sub(r"[$@*]|\?(?=\?)|\\(?=\s|$)", lambda found: f"\\x{ord(found[0]):02x}", plain)


def array_type(real: str, shape: Sequence[int]) -> str:
    return real + "".join(f"[{size}]" for size in shape)


def struct(fields: Iterable[str], name: str) -> str:
    return "\n".join(["typedef struct {", *(f"    {field}" for field in fields), f"}} {name};"])


def function(head: str, body: Iterable[str]) -> str:
    return "\n".join([head, "{", *(f"    {line}" for line in body), "}\n"])


def tables(named: Mapping[str, Floats]) -> str:
    definitions = []
    for name, values in named.items():
        real = "float" if values.itemsize == 4 else "double"
        numbers = [literal(value, real) for value in values.ravel().tolist()]
        rows = ",\n    ".join(", ".join(numbers[start : start + 8]) for start in range(0, len(numbers), 8))
        definitions.append(f"$_table {real} {name}[{len(numbers)}] = {{\n    {rows}\n}};\n")
    return "\n".join(definitions)
