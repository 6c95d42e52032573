"""Run a stream's exported files on an input (steps, *frame)."""

import shutil
import subprocess

import numpy as np
import pytest

COMPILERS = [name for name in ("gcc", "clang") if shutil.which(name)]
needs_c = pytest.mark.skipif(not COMPILERS, reason="needs a C compiler")

STRICT = ["-std=c99", "-Wall", "-Wextra", "-pedantic", "-Wdouble-promotion", "-Wshadow", "-Werror"]
SANITISED = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

_PIPE = """
#include <stdio.h>
#include "model.h"

int main(void)
{
    static model_state s;
    static float x[MODEL_INPUTS], y[MODEL_OUTPUTS];
    model_reset(&s);
    while (fread(x, sizeof x, 1, stdin)) {
        model_step(&s, x, y);
        fwrite(y, sizeof y, 1, stdout);
    }
    return 0;
}
"""


def run(*command, given=None):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True)
    assert done.returncode == 0 and not done.stderr, (done.stdout[-2000:], done.stderr.decode()[:2000])
    return done.stdout


def through_c(source, x, flags=("-O2",), compiler=None):
    """`source` is a file model.c. The outputs come back as one row a step."""
    (main := source.with_name("main.c")).write_text(_PIPE)
    run(compiler or COMPILERS[0], *STRICT, *flags, main, source, "-lm", "-o", main.with_suffix(""))
    found = run(main.with_suffix(""), given=np.asarray(x, np.float32).tobytes())
    return np.frombuffer(found, np.float32).reshape(len(x), -1)


def through_onnx(path, x):
    """This knows only the file: the frame and then the states, which start as zeros."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    frame, *ports = session.get_inputs()
    streams = x.shape[1] if frame.shape[:1] == ["streams"] else 1
    states, ys = [np.zeros((streams, port.shape[1]), np.float32) for port in ports], []
    names = [port.name for port in (frame, *ports)]
    for each in x:
        y, *states = session.run(None, dict(zip(names, [np.asarray(each), *states], strict=True)))
        ys.append(y)
    return np.stack(ys)
