"""The C and the ONNX file of a stream give what the model gives on the whole sequence.

BACKTHROUGH_STREAM_STEPS sets the length of the long runs, and BACKTHROUGH_RANDOM_STEPS the number of random steps.
"""

import os
import random
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest
import torch
from random_steps import RandomStep
from stream_checks import COMPILERS, SANITISED, STRICT, needs_c, run, through_c, through_onnx
from stream_models import MAIN, OTHERS, built
from torch import nn

import backthrough as bt
from backthrough.engine.ir.operations import Pointwise
from backthrough.streaming import onnx_file
from backthrough.streaming.c import arithmetic

STEPS = int(os.environ.get("BACKTHROUGH_STREAM_STEPS", 2001))


@needs_c
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "convolution")) for name in MAIN | OTHERS]
)
def test_python_onnx_and_c_agree_with_the_model(name, tmp_path):
    live, case = built(name)
    x, y = case(STEPS)
    onnx.checker.check_model(path := live.export(tmp_path / "model.onnx"), full_check=True)
    found = {
        "Python": np.stack([live(frame) for frame in x]),
        "ONNX": through_onnx(path, x),
        "C": through_c(live.export(tmp_path / "model.c"), x).reshape(y.shape),
    }
    errors = {way: float(np.abs(each - y).max()) for way, each in found.items()}
    print(name, errors)
    assert all(error <= 1e-4 for error in errors.values()), errors
    for compiler in COMPILERS:
        run(compiler, *STRICT, "-fsyntax-only", "-DMODEL_SELF_TEST", tmp_path / "model.c")


@needs_c
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("BACKTHROUGH_RANDOM_STEPS", 6))))
def test_a_random_step_agrees_under_the_sanitisers(seed, tmp_path):
    torch.manual_seed(seed)
    step = RandomStep(random.Random(seed), batch=1 + seed % 3).requires_grad_(False)
    state, x = step.example(STEPS)

    def model(x, state=state):
        return torch.cat([y.reshape(*x.shape[:2], -1) for y in bt.scan(step, state, x)[1]], -1)

    live = bt.stream(model, x[:3], time=0)
    x = x[: 30_000_000 // live(x[0]).numel()]  # A wide step gets fewer, to bound the memory.
    live.reset()
    y = model(x).numpy()
    with bt.reference():
        exact = model(x[:200]).numpy(), step.double() and model(x[:200].double(), state.double()).numpy()
    allowed = 1e-4 * max(1, np.abs(y).max())
    if np.abs(exact[0] - exact[1]).max() > allowed / 10:
        pytest.skip("This step blows rounding errors up in PyTorch too.")
    source = live.export(tmp_path / "model.c")
    found = [live(x).numpy(), through_onnx(live.export(tmp_path / "model.onnx"), x.numpy())]
    found.append(through_c(source, x, SANITISED, COMPILERS[seed % len(COMPILERS)]).reshape(y.shape))
    print(seed, len(x), [float(np.abs(each - y).max()) for each in found])
    for each in found:
        np.testing.assert_allclose(each, y, rtol=0, atol=allowed)


@needs_c
@pytest.mark.slow
def test_every_operation_keeps_its_digits_and_its_special_values(tmp_path):
    unary = [torch.sigmoid, torch.tanh, torch.exp, torch.expm1, torch.log, torch.log1p, torch.sqrt, torch.erf]
    unary += [torch.sin, torch.cos, torch.atan, torch.round, torch.relu, torch.neg, lambda x: x.abs() ** 1.7]

    def model(x):
        return torch.stack([*(each(x) for each in unary), (x <= 1) * 1.0, (x == 0.5) * 1.0], -1)

    sizes = torch.cat(
        [torch.logspace(-20, 1.9, 500), torch.tensor([0, 0.5, 1, 2.5, 1e3, torch.inf, torch.nan])]
    )
    x, live = torch.cat([sizes, -sizes]), bt.stream(model, torch.ones(3), time=0)
    source, expected = live.export(tmp_path / "model.c"), model(x).numpy()
    for compiler in COMPILERS:
        # Far in the sigmoid's tail, this is what half a unit in the last place of x is worth.
        np.testing.assert_allclose(through_c(source, x, SANITISED, compiler), expected, 4e-6, 1e-37)
    found = through_onnx(live.export(tmp_path / "model.onnx"), x.numpy())
    np.testing.assert_allclose(found, expected, 1e-5, 1e-6)


@pytest.fixture(scope="module")
def live():
    return built("lstm")[0]


@needs_c
@pytest.mark.parametrize("compiler", COMPILERS)
def test_the_self_test_passes_and_can_fail(live, compiler, tmp_path):
    source, program = live.export(tmp_path / "my amp-2.c"), tmp_path / "test"
    build = compiler, *STRICT, "-DMY_AMP_2_SELF_TEST", source, "-lm", "-o", program
    run(*build)
    assert b"agree with PyTorch" in run(program)
    source.write_text(source.read_text().replace("more = e.power + 1.0f", "more = e.power + 1.01f"))
    run(*build)
    assert subprocess.run([program], capture_output=True).returncode == 1


@pytest.mark.skipif(not (shutil.which("g++") and shutil.which("nm")), reason="needs GCC and nm")
def test_the_file_serves_cpp_and_has_no_variables_of_its_own(live, tmp_path):
    live.notes = ['A "name" */ #error /* ??/ $ @ é\n \\']
    source = live.export(tmp_path / "amp.c")
    live.notes = []
    assert re.findall("#include <(.*)>", source.read_text().partition("SELF_TEST")[0]) == ["math.h"]
    run("gcc", *STRICT, "-O2", "-c", source, "-o", tmp_path / "amp.o")
    symbols = [line.split()[-2:] for line in run("nm", tmp_path / "amp.o").decode().splitlines()]
    assert {kind for kind, _ in symbols} <= set("TtrU")
    assert {name for kind, name in symbols if kind == "T"} == {"amp_reset", "amp_step", "amp_run"}
    assert {name for kind, name in symbols if kind == "U"} <= {"memset", "memcpy", "__stack_chk_fail"}
    (tmp_path / "main.cpp").write_text(
        '#include "amp.h"\nint main() { amp_state s; amp_reset(&s); return sizeof s != 64; }'
    )
    assert "state   64 bytes" in source.with_suffix(".h").read_text()
    run("g++", *STRICT[1:], tmp_path / "main.cpp", tmp_path / "amp.o", "-o", tmp_path / "main")
    run(tmp_path / "main")
    run("g++", *STRICT[1:], "-x", "c++", "-fsyntax-only", source)


@needs_c
def test_a_fading_state_never_becomes_denormal(tmp_path):
    live = bt.stream(
        lambda x: bt.scan(lambda s, v: (0.9 * s + v, s), torch.zeros(()), x)[1], torch.ones(4), 0
    )
    y = through_c(live.export(tmp_path / "model.c"), np.eye(1, 2000)[0])
    assert y[-1] == 0 and 1e-31 < y[y > 0].min() < 1e-29


def test_onnx_takes_any_number_of_streams(tmp_path):
    model, x = nn.GRU(3, 5), torch.randn(20, 7, 3)
    path = bt.stream(model, x[:, :1], time=0).export(tmp_path / "model.onnx")
    np.testing.assert_allclose(through_onnx(path, x.numpy()), model(x)[0].detach(), atol=1e-5)


def test_onnx_keeps_the_axis_of_streams_and_a_nan_in_a_maximum(tmp_path):
    x = torch.randn(9, 9).fill_diagonal_(torch.nan)
    x[0, 0] = torch.inf
    live = bt.stream(lambda x: x.amax(-1), x, time=0)
    live.reset(streams=3)
    found = through_onnx(live.export(tmp_path / "model.onnx"), x.view(3, 3, 9).numpy())
    np.testing.assert_array_equal(found, x.amax(-1).view(3, 3))


def test_nothing_is_written_that_is_wrong_or_cannot_be_named(live, tmp_path, monkeypatch):
    monkeypatch.setitem(onnx_file._OPERATORS, Pointwise.TANH, "Sin")
    for name, message in [
        ("a.onnx", "ONNX Runtime differs"),
        ("2a.c", "a letter first"),
        ('a"b.c', "ASCII letters"),
        ("math.c", "C's headers"),
        ("features.c", "C's headers"),
        ("a.h", "ends in .c or .onnx"),
    ]:
        with pytest.raises(bt.InputError, match=message):
            live.export(tmp_path / name)
    monkeypatch.delitem(arithmetic.EXPRESSIONS["float"], Pointwise.TANH)
    with pytest.raises(bt.InputError, match="TANH, for which there is no C"):
        live.export(tmp_path / "a.c")
    assert not any(tmp_path.iterdir())
