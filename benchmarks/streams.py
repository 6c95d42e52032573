"""Time a stream: from Python against ONNX Runtime, and as C against RTNeural.

    python benchmarks/streams.py python
    python benchmarks/streams.py c RTNEURAL [--compiler gcc] [--flags "-O3 -march=haswell"]

RTNEURAL is a copy of github.com/jatinchowdhury18/RTNeural, with its `modules` folder filled.
"""

import argparse
import ctypes
import hashlib
import json
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper, numpy_helper
from timing import against, header, race, row
from torch import nn

import backthrough as bt

SIZES = [(1, 16), (1, 40), (40, 96)]
CASES = [(kind, *size) for kind in ("LSTM", "GRU") for size in SIZES]
BACK_ENDS = {"EIGEN": "modules/Eigen", "XSIMD": "modules/xsimd/include"}
STEPS, BLOCK, CALLS = 1000, 120, 100

RIVAL = """
static RTNeural::ModelT<float, {inputs}, {units}, RTNeural::{kind}LayerT<float, {inputs}, {units}>> {name};
extern "C" void {name}_load(const char *weights) {{
    RTNeural::torch_helpers::load{kind}<float>(nlohmann::json::parse(weights), "", {name}.get<0>());
    {name}.reset();
}}
extern "C" void {name}_run(const float *x, float *y, size_t steps) {{
    for (size_t t = 0; t < steps; t++) {{
        {name}.forward(x + t * {inputs});
        std::copy_n({name}.getOutputs(), {units}, y + t * {units});
    }}
}}
"""


def native_session(layer):
    """This is ONNX Runtime at its best: one LSTM operator, with nothing around it."""

    def reordered(*names):
        parts = [getattr(layer, name).detach().chunk(4) for name in names]
        return torch.cat([each[gate] for each in parts for gate in (0, 3, 1, 2)])[None].numpy()

    weights = {"W": reordered("weight_ih_l0"), "R": reordered("weight_hh_l0")}
    weights["B"] = reordered("bias_ih_l0", "bias_hh_l0")
    node = helper.make_node(
        "LSTM", ["x", *weights, "", "h", "c"], ["y", "h1", "c1"], hidden_size=layer.hidden_size
    )
    inputs, outputs = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        for names in (["x", "h", "c"], ["y", "h1", "c1"])
    )
    stored = [numpy_helper.from_array(values, name) for name, values in weights.items()]
    graph = helper.make_graph([node], "lstm", inputs, outputs, stored)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    states = [np.zeros((1, 1, layer.hidden_size), np.float32)] * 2

    def call(x):
        y, *states[:] = session.run(None, {"x": x, "h": states[0], "c": states[1]})
        return y[:, 0]

    return call


def repeated(call, x):
    for _ in range(CALLS):
        call(x)


def python():
    print("Microseconds for a call of an LSTM, on one thread\n")
    header("Inputs, units", "Frames", "Arrays", "Tensors", "ONNX Runtime")
    for inputs, units, frames in [
        *((*size, 1) for size in SIZES),
        *((40, n, BLOCK) for n in (32, 64, 128, 256, 512)),
    ]:
        layer, x = nn.LSTM(inputs, units), torch.randn(frames, 1, inputs)
        live, rival = bt.stream(layer, x, time=0), native_session(layer)
        np.testing.assert_allclose(live(x), rival(x.numpy()), atol=1e-5)
        own, calls = (x[0], CALLS) if frames == 1 else (x, 1)
        pairs = (live, own.numpy()), (live, own), (rival, x.numpy())
        times = race(*(partial(repeated, *pair) if frames == 1 else partial(*pair) for pair in pairs))
        arrays, tensors, theirs = (1e3 * each / calls for each in times)
        row(f"{inputs}, {units}", str(frames), f"{arrays:.3g}", f"{tensors:.3g}", against(theirs, arrays))


def library(command, path):
    subprocess.run([*map(str, command), "-shared", "-fPIC", "-o", path], check=True)
    return ctypes.CDLL(path)


def rival_library(copy, back_end, compiler, flags):
    """These take long to build, so they are kept beside the copy."""
    text = "#include <RTNeural/RTNeural.h>\n" + "".join(
        RIVAL.format(kind=kind, inputs=inputs, units=units, name=f"{kind}{units}")
        for kind, inputs, units in CASES
    )
    command = [compiler.replace("gcc", "g++").replace("clang", "clang++"), *flags, "-std=gnu++17", "-DNDEBUG"]
    command += [f"-I{copy}", f"-I{copy / BACK_ENDS[back_end]}", f"-DRTNEURAL_USE_{back_end}=1"]
    command += [
        "-DRTNEURAL_DEFAULT_ALIGNMENT=32",
        "-DEIGEN_STACK_ALLOCATION_LIMIT=0",
        "-fno-semantic-interposition",
    ]
    built = copy / f"rival-{hashlib.sha256(repr([text, command]).encode()).hexdigest()[:12]}.so"
    if built.exists():
        return ctypes.CDLL(built)
    built.with_suffix(".cpp").write_text(text)
    return library([*command, built.with_suffix(".cpp")], built)


def aligned(*shape):
    return torch.randn(shape).numpy()  # PyTorch aligns to 64 bytes, and RTNeural needs that of its input.


def c(copy, compiler, flags, folder):
    rivals = [rival_library(copy, back_end, compiler, flags) for back_end in BACK_ENDS]
    print(f"Microseconds for a step, with {compiler} {' '.join(flags)}\n")
    header("Cell, inputs, units", "Ours", "RTNeural, Eigen", "RTNeural, xsimd")
    gains = []
    for kind, inputs, units in CASES:
        name, layer, x, y = (
            f"{kind}{units}",
            getattr(nn, kind)(inputs, units),
            aligned(STEPS, inputs),
            aligned(STEPS, units),
        )
        source = bt.stream(layer, x, time=0).export(folder / f"{name}.c")
        ours = library([compiler, *flags, "-fno-semantic-interposition", source], source.with_suffix(".so"))
        state = np.zeros(2 * units, np.float32)
        series = ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data), ctypes.c_size_t(STEPS)
        calls = [partial(ours[f"{name}_run"], ctypes.c_void_p(state.ctypes.data), *series)]
        for rival in rivals:
            rival[f"{name}_load"](
                json.dumps({key: w.tolist() for key, w in layer.state_dict().items()}).encode()
            )
            calls.append(partial(rival[f"{name}_run"], *series))
        for call in calls:
            y.fill(np.nan)
            call()
            np.testing.assert_allclose(y, layer(torch.from_numpy(x))[0], atol=1e-5)
        own, *theirs = (1e3 * each / STEPS for each in race(*calls))
        gains.append(min(theirs) / own)
        row(
            f"{kind}, {inputs}, {units}",
            f"{own:.3g}",
            *(f"{each:.3g} ({each / own:.2f}×)" for each in theirs),
        )
    print(
        f"\nOver the faster back end: {geometric_mean(gains):.2f}× as a geometric mean, and at least {min(gains):.2f}×"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["python", "c"])
    parser.add_argument("rtneural", nargs="?", type=Path)
    parser.add_argument("--compiler", default="gcc")
    parser.add_argument("--flags", default="-O3 -march=haswell")
    given = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    if given.part == "python":
        python()
    elif given.rtneural is None:
        parser.error("c needs the path of RTNeural")
    else:
        with tempfile.TemporaryDirectory() as folder:
            c(given.rtneural.resolve(), given.compiler, given.flags.split(), Path(folder))
