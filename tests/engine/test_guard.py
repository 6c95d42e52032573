"""The kernels compute what a user's step would compute just now, or they do not run."""

import itertools
import random
import subprocess
import sys
import time
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from layer_checks import assert_close, launches
from torch import nn

import backthrough as bt
from backthrough import cells
from backthrough.engine import plans
from backthrough.engine.cpu import jit
from backthrough.engine.tracing import trace
from backthrough.nn.stepping import find_plan
from backthrough.structure import Recursive, TreeCell, from_terms

SCALE, STEPS = 0.5, 0
X = torch.linspace(-2, 2, 48).reshape(6, 4, 2)
FOREST = from_terms(["f(g(a, b), g(b, f(a, a)))"])


class Runner:
    """A runner holds a layer over time or over trees whose new state is `finish(cell, y)`."""

    def __init__(self, finish, over_trees=False):
        class Mine(TreeCell if over_trees else bt.Cell):
            rate = 0.5

            def forward(self, x, h):
                return finish(self, self.read(x) + (h[0] - h[1] if over_trees else h) / 2)

        torch.manual_seed(0)
        self.layer = Recursive(Mine, 2, 3) if over_trees else bt.nn.Recurrent(Mine, 2, 3)
        self.cell = self.layer.cell if over_trees else self.layer.cells[0]
        self.cell.read, self.over_trees = nn.Linear(2, 3), over_trees

    def __call__(self, x=X):
        return self.layer(FOREST, x[:4, 0]) if self.over_trees else self.layer(x)[0]

    def expected(self, x=X):
        with bt.reference():
            return self(x)


@pytest.fixture(params=[False, True], ids=["time", "trees"])
def over_trees(request):
    return request.param


CHANGES = {
    "nested": (lambda c: c.cfg.dt, lambda c: setattr(c.cfg, "dt", 0.9)),
    "class": (lambda c: c.rate, lambda c: setattr(type(c), "rate", 0.9)),
    "array": (lambda c: float(c.array[0]), lambda c: c.array.fill(0.9)),
    "set": (lambda c: max(c.options), lambda c: c.options.add(0.9)),
    "numpy scalar": (lambda c: c.dt, lambda c: setattr(c, "dt", np.float32(0.9))),
    "buffer": (lambda c: c.buffer.tolist()[0], lambda c: c.buffer.fill_(0.9)),
    "global": (lambda c: SCALE, lambda c: globals().update(SCALE=0.9)),
    "array as a tensor": (lambda c: torch.from_numpy(c.array), lambda c: c.array.fill(0.9)),
}


@pytest.mark.parametrize(("read", "change"), CHANGES.values(), ids=CHANGES)
@pytest.mark.filterwarnings("error")
def test_a_changed_value_takes_effect_on_the_kernels(read, change, over_trees, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 0.5)
    run = Runner(lambda cell, y: y * read(cell), over_trees)
    vars(run.cell).update(cfg=SimpleNamespace(dt=0.5), options={0.5}, dt=np.float32(0.5))
    run.cell.array = np.full(3, 0.5, np.float32)
    run.cell.register_buffer("buffer", torch.full((1,), 0.5))
    with torch.no_grad():
        before = run()
        change(run.cell)
        assert run.layer.explain().startswith("Fused")
        assert_close(run(), run.expected())
        assert not torch.allclose(run(), before)


@dataclass(slots=True)
class Slotted:
    t: int = 0


def bump(owner):
    owner.t += 1
    return owner.t


def bump_global():
    global STEPS
    STEPS += 1
    return STEPS


def closure_counter():
    t = 0

    def advance():
        nonlocal t
        t += 1
        return t

    return advance


def imports_random():
    import random as chance

    return chance.random()


# Most take the same branch for the first few steps, so that no recording could tell.
PER_STEP = {
    "random": lambda c: random.random() < 0.9,
    "imported in the step": lambda c: imports_random() < 0.9,
    "own generator": lambda c: c.own.python.random() < 0.9,
    "np.random": lambda c: np.random.rand() < 0.9,
    "numpy generator": lambda c: c.own.numpy.random() < 0.9,
    "attribute": lambda c: bump(c) < 4,
    "class attribute": lambda c: bump(type(c)) < 4,
    "nested attribute": lambda c: bump(c.own) < 4,
    "slot": lambda c: bump(c.own.slotted) < 4,
    "global": lambda c: bump_global() < 4,
    "closure": lambda c: c.own.closure() < 4,
    "list": lambda c: c.own.seen.append(1) or len(c.own.seen) < 4,
    "dict": lambda c: c.own.table.setdefault(len(c.own.table), len(c.own.table)) < 3,
    "array": lambda c: np.add(c.own.array, 1, out=c.own.array)[0] < 4,
    "iterator": lambda c: next(c.own.count) < 3,
    "fresh generator": lambda c: np.random.default_rng().random() < 2,
    "clock": lambda c: time.time() > 0,
}


@pytest.mark.parametrize("condition", PER_STEP.values(), ids=PER_STEP)
def test_a_step_that_can_differ_from_the_last_runs_its_own_code(condition, over_trees):
    run = Runner(lambda cell, y: y.tanh() if condition(cell) else -y, over_trees)

    def from_the_start(call):
        random.seed(0), np.random.seed(0), globals().update(STEPS=0)
        run.cell.t = type(run.cell).t = 0
        own = run.cell.own = SimpleNamespace(t=0, seen=[], table={}, array=np.zeros(1), slotted=Slotted())
        own.python, own.numpy = random.Random(0), np.random.default_rng(0)
        own.closure, own.count = closure_counter(), itertools.count()
        return [call(), call(), random.random(), np.random.rand()]

    with pytest.warns(UserWarning, match="random numbers|at every step") as caught:
        found = from_the_start(run)
    assert len(caught) == 1
    torch.testing.assert_close(found, from_the_start(run.expected), rtol=0, atol=0)


def test_a_step_that_draws_only_in_training_is_compiled_in_evaluation():
    run = Runner(lambda cell, y: -y if cell.training and random.random() < 0.01 else y)
    assert run.layer.eval().explain().startswith("Fused")
    assert "draws random numbers" in run.layer.train().explain()


def in_place(method):
    def finish(cell, y):
        z = y * 2
        method(z)
        return y + z

    return finish


@pytest.mark.parametrize(
    ("finish", "cause"),
    [
        (lambda cell, y: y if y.tolist()[0][0] > 0 else -y, "through tolist"),
        (lambda cell, y: y * float(y.detach().numpy().max()), "through numpy"),
        (lambda cell, y: y * ((y > 0).byte() + 1), "leaves float32"),
        (lambda cell, y: y * y.signbit(), "makes a mask"),
        (in_place(torch.Tensor.detach_), "detach_"),
        (in_place(lambda z: setattr(z, "data", -z)), r"sets \.data"),
        (in_place(lambda z: z.register_hook(torch.neg)), "hook"),
    ],
)
def test_what_is_not_modelled_falls_back(finish, cause):
    run = Runner(finish)
    with pytest.warns(UserWarning, match=cause):
        assert torch.equal(run(), run.expected())


@pytest.mark.parametrize(
    "finish",
    [
        lambda cell, y: y * cell.per_row[: len(y)],
        lambda cell, y: -y if len(y) == 4 else y,
        lambda cell, y: y * torch.full_like(y, 2, dtype=torch.bool) + (torch.ones_like(y) / len(y)).exp(),
    ],
)
def test_a_step_may_depend_on_the_size_of_its_batch(finish):
    run = Runner(finish)
    run.cell.per_row = torch.rand(4, 3)
    with launches() as calls, torch.no_grad():
        for x in X, X[:, :1], X[:, :2]:
            assert_close(run(x), run.expected(x))
    assert calls.call_count == 3


def test_a_step_may_ask_whether_gradients_are_on():
    run = Runner(lambda cell, y: y * (0.5 if torch.is_grad_enabled() else 0.9))
    for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
        with mode(), launches() as calls:
            assert_close(run(), run.expected())
        assert calls.call_count == 1


def test_masks_add_as_in_pytorch():
    run = Runner(lambda cell, y: y * ((y > 0) + (y > 0.5)) + ((y > 0) & ~(y > 1)) + y * cell.keep)
    run.cell.register_buffer("keep", torch.tensor([True, False, True]))
    with launches() as calls, torch.no_grad():
        assert_close(run(), run.expected())
    assert calls.call_count == 1


def test_a_weight_that_no_gradient_reaches_gets_none(over_trees):
    run = Runner(lambda cell, y: torch.where(y > cell.threshold.exp(), y, y * cell.gain.detach()), over_trees)
    run.cell.threshold, run.cell.gain = nn.Parameter(torch.zeros(3)), nn.Parameter(torch.rand(3))
    run().sum().backward()
    assert run.layer.explain().startswith("Fused")
    assert [name for name, p in run.cell.named_parameters() if p.grad is None] == ["threshold", "gain"]


@pytest.mark.parametrize("width", [7, 33, 100])
def test_layer_norm_of_a_constant_row_is_zero(width):
    class Normalising(bt.Cell):
        def forward(self, x, h):
            return nn.functional.layer_norm(x * 1.1 + 0.3, (width,))

    x = torch.logspace(-3, 5, 50)[None, :, None].expand(1, 50, width)
    with launches() as calls:
        assert not bt.nn.Recurrent(Normalising, width, width)(x)[0].any()
    assert calls.call_count == 1


def test_a_shifted_state_is_not_cut_into_pieces():
    class Shifting(bt.Cell):
        def forward(self, x, s):
            return torch.cat([s[:, -1:], s[:, :-1]], 1) + x

    cell = Shifting(1, 256)
    assert len(find_plan(cell, plans.survey(cell)).kernels.program.nodes) < 10
    bt.check_cell(Shifting, 1, 256)


def test_values_that_keep_changing_stop_the_compiling(monkeypatch):
    monkeypatch.setattr(plans, "MAX_PROGRAMS", 2)
    run = Runner(lambda cell, y: y * cell.rate)
    paths = [run.layer.explain() for run.cell.rate in (0.1, 0.2, 0.3, 0.1)]
    assert ["keep changing" in path for path in paths] == [False, False, True, False]


def test_a_built_in_cell_is_recorded_only_if_it_is_patched_or_subclassed(monkeypatch):
    def recordings(layer):
        with patch.object(trace, "record_step", wraps=trace.record_step) as record, torch.no_grad():
            layer(X), record.reset_mock()
            found = layer(X)
            with bt.reference():
                assert_close(found, layer(X))
        return record.call_count

    layer = bt.nn.Recurrent("rnn", 2, 3)
    assert recordings(layer) == 0
    assert recordings(bt.nn.Recurrent(type("Mine", (cells.RNN,), {}), 2, 3)) == 1
    for owner, name, patched in [
        (cells.RNN, "forward", lambda self, x, h: self.from_x(x) - h),
        (bt.Cell, "gate", lambda self, name, value: -value),
        (layer.cells[0], "candidate", torch.neg),
    ]:
        with patch.object(owner, name, patched):
            assert recordings(layer) == 1
    assert recordings(layer) == 0


def test_a_hook_on_all_modules_runs_at_every_step():
    layer, seen = bt.nn.Recurrent("rnn", 2, 3), []
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        layer(X)
    assert seen.count(layer.cells[0]) == len(X)


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.slow
def test_a_changed_array_takes_effect_under_torch_compile(fullgraph):
    torch.compiler.reset()
    run = Runner(lambda cell, y: y * torch.from_numpy(cell.array))
    run.cell.array = np.zeros(3, np.float32)
    compiled = torch.compile(run.layer, backend="eager", fullgraph=fullgraph)
    with torch.no_grad(), launches() as calls:
        for run.cell.array[:] in 0.5, 0.9:
            assert_close(compiled(X)[0], run.expected())
    assert calls.call_count == (0 if fullgraph else 2)


@pytest.mark.parametrize(
    ("breakage", "cause"),
    [
        ("sys.modules['llvmlite'] = None", "machine code cannot be generated"),
        ("del torch._C._has_storage", "lacks a name"),
    ],
)
def test_without_the_jit_or_a_private_name_the_layers_warn_once_and_run(breakage, cause):
    program = f"""
import sys, warnings, torch
{breakage}
import backthrough as bt
with warnings.catch_warnings(record=True, action="always") as caught:
    for layer in bt.nn.LSTM(2, 3), bt.nn.Recurrent("gru", 2, 3):
        layer(torch.ones(4, 5, 2))[0].sum().backward()
print(len(caught), caught[0].message, layer.explain())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.startswith("1 ") and printed.count(cause) == 2


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS finds a loaded library only by its path")
def test_pytorchs_library_is_found_outside_its_package(monkeypatch, tmp_path):
    expected = jit.parallel_for()
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    assert jit.parallel_for.__wrapped__() == expected
