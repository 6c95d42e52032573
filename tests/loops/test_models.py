"""An accelerated model must still be all that it was to the rest of PyTorch."""

import copy
import io
import linecache
import pickle
import threading

import pytest
import torch
from loop_checks import assert_same, check, observed, sample
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint
from written_loops import LOOPS

import backthrough as bt
from backthrough.loops import capture, driver


class Leaky(nn.Module):
    calls = 0

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        h, hs = torch.zeros_like(x[0]), []
        for t in range(len(x)):
            h = torch.tanh(x[t] + self.linear(h))
            hs.append(h)
        return torch.stack(hs)

    def count(self):
        type(self).calls += 1


class Scaled(Leaky):
    def forward(self, x, *, gain=2):
        return gain * super().forward(x)


def inputs():
    return sample()[:1]


def assert_compiled_like(fast, plain):
    for seed in range(2):
        assert_same(observed(fast, inputs, seed), observed(plain, inputs, seed))
    assert "Compiled, 40 of 40 steps" in bt.explain(fast)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_loops_from_research_code(name):
    torch.manual_seed(0)
    module, given = LOOPS[name]()
    explanation = check(module, lambda: given, tolerance=5e-2 if name == "slstm_bf16" else 1e-3)
    assert ("Compiled" in explanation) == (name != "conv_lstm")


def test_only_the_instance_is_changed_and_there_is_a_way_back():
    plain, code = nn.Sequential(Scaled()), Leaky.forward.__code__
    fast = bt.accelerate(copy.deepcopy(plain))
    assert "call it once" in bt.explain(fast)
    assert_compiled_like(fast, plain)
    assert type(plain[0]) is Scaled and Leaky.forward.__code__ is code and repr(fast) == repr(plain)
    assert fast.state_dict().keys() == plain.state_dict().keys()
    fast[0].count()
    assert vars(Scaled)["calls"] == 1
    (x,) = inputs()
    with bt.reference():
        assert torch.equal(fast(x), plain(x))
    assert type(bt.accelerate(fast, enabled=False)[0]) is Scaled
    assert torch.equal(fast(x), plain(x))
    assert bt.accelerate(bt.accelerate(inputs), enabled=False) is inputs


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_accelerated_too(clone):
    plain = Leaky()
    fast = bt.accelerate(copy.deepcopy(plain))
    fast(*inputs())
    assert_compiled_like(clone(fast), plain)


def test_a_parametrised_module_and_torchscript():
    plain = Leaky()
    parametrizations.orthogonal(plain.linear)
    plain.gain = nn.Parameter(torch.ones(()))
    parametrize.register_parametrization(plain, "gain", nn.Softplus())
    fast = bt.accelerate(copy.deepcopy(plain))
    assert_same(observed(fast, inputs, 0), observed(plain, inputs, 0))
    assert fast.gain == plain.gain
    fast, (x,) = bt.accelerate(Leaky()), inputs()
    with pytest.warns(DeprecationWarning):
        torch.testing.assert_close(torch.jit.script(fast)(x), fast(x))


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.first, self.second, self.reentrant = Leaky(), Leaky(), reentrant

    def forward(self, x):
        x = checkpoint(self.first, x, use_reentrant=self.reentrant)
        return checkpoint(twice, self.second, x, use_reentrant=self.reentrant)


def twice(layer, x):
    h = 0
    for row in layer(x):
        h = 0.5 * h + nn.functional.dropout(row)
    return h


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    plain, gradients = Checkpointed(reentrant), []
    fast = bt.accelerate(copy.deepcopy(plain))
    for model in (fast, plain):
        torch.manual_seed(0)
        for _ in range(2):
            model(*inputs()).square().sum().backward()
        gradients.append([weight.grad for weight in model.parameters()])
    assert_same(*gradients)
    assert "in twice: Compiled" in bt.explain(fast)


@pytest.mark.slow
def test_distributed_data_parallel(tmp_path):
    plain, (x,) = Leaky(), inputs()
    torch.distributed.init_process_group(
        "gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1
    )
    try:
        fast = nn.parallel.DistributedDataParallel(
            bt.accelerate(copy.deepcopy(plain)), find_unused_parameters=True
        )
        for model in (fast, plain, fast, plain):
            model(x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    assert_same([fast.module.linear.weight.grad], [plain.linear.weight.grad])
    assert "Compiled" in bt.explain(fast)


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_torch_compile(fullgraph):
    torch.compiler.reset()
    plain, x = nn.Sequential(nn.Tanh(), Leaky()), sample(16)[0]
    fast = bt.accelerate(copy.deepcopy(plain))
    found = torch.compile(fast, backend="eager", fullgraph=fullgraph)(x)
    assert_same(
        [found, *torch.autograd.grad(found.sum(), x)], [y := plain(x), *torch.autograd.grad(y.sum(), x)]
    )
    assert ("Compiled" in bt.explain(fast)) != fullgraph


def test_inference_mode_second_derivatives_and_threads():
    plain, (x,) = Leaky(), inputs()
    fast, results = bt.accelerate(copy.deepcopy(plain)), []
    with torch.inference_mode():
        assert_same([fast(x + 0)], [plain(x)])
        assert "Compiled" in bt.explain(fast)
    for model in (fast, plain):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), x))
    assert_same(*results)
    outputs = []
    threads = [threading.Thread(target=lambda: outputs.extend(fast(x) for _ in range(5))) for _ in range(3)]
    [each.start() for each in threads], [each.join() for each in threads]
    assert_same(outputs, [plain(x)] * 15)


class Residual(nn.LSTM):
    def forward(self, x):
        return x + super().forward(x)[0]


def test_a_subclass_of_a_recurrent_layer():
    plain = Residual(4, 4)
    fast = torch.load(_saved(bt.accelerate(copy.deepcopy(plain))), weights_only=False)
    assert isinstance(fast, Residual) and isinstance(fast, bt.nn.LSTM) and "Fused" in bt.explain(fast)
    assert_same(observed(fast, inputs, 0), observed(plain, inputs, 0))
    assert type(bt.accelerate(fast, enabled=False)) is Residual


def _saved(model):
    torch.save(model, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


CELL = """import torch

def total(x):
    h = torch.zeros_like(x[0])
    for row in x:
        h = 0.5 * h + row
    return h
"""


def test_a_notebook_no_source_and_a_file_that_has_changed(monkeypatch):
    """A notebook compiles each statement alone, and leaves its text in `linecache`."""
    for text, words in (
        (CELL, "Compiled"),
        ("", "not at hand"),
        (CELL.replace("0.5", "0.7"), "not what was"),
    ):
        name, space = f"<cell {words}>", {"__name__": "__main__", "torch": torch}
        exec(compile(CELL.removeprefix("import torch"), name, "exec"), space)
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(keepends=True), name))
        assert words in check(space["total"], inputs)


def test_explain_gives_the_line_that_stopped_a_loop_and_what_to_change():
    def reading(x):
        h = torch.zeros(3, 4)
        for row in x:
            h = h + row
            h = h / max(1, h.norm().item())
        return h

    line = reading.__code__.co_firstlineno
    explanation = check(reading, inputs)
    assert explanation.startswith(f"test_models.py:{line + 2} in ")
    assert f"through item (test_models.py:{line + 4}). Keep it a tensor" in explanation


def test_costs_leave_a_short_loop_alone_and_remember_that(monkeypatch):
    fast, short = bt.accelerate(Leaky()), sample(14)[0]
    fast(sample(200)[0])
    assert "Compiled" in bt.explain(fast)
    fast(short)
    monkeypatch.setattr(capture.Capture, "run_from", None)
    fast(short)
    assert "too short" in bt.explain(fast)


def test_a_model_that_never_gains_rests_until_its_calls_change(monkeypatch):
    def loop(x, steps):
        h = x[0]
        for t in range(steps * options["stride"]):
            h = 0.5 * h + x[t]
        return h

    options, entries, described = {"stride": 1}, [], driver.described
    monkeypatch.setattr(driver, "described", lambda source: entries.append(1) or described(source))
    longer, later, (x,) = bt.accelerate(loop), bt.accelerate(loop), inputs()
    for _ in range(100):
        longer(x, 4), later(x, 4)
    assert len(entries) < 50
    longer(x, 40)
    options["stride"] = 10
    for _ in range(100):
        later(x, 4)
    assert "Compiled" in bt.explain(longer) and "Compiled" in bt.explain(later)


def test_gradient_flow_follows_a_captured_loop():
    class Scanned(Leaky):
        def forward(self, x):
            return bt.scan(lambda h, x: (torch.tanh(x + self.linear(h)),) * 2, torch.zeros_like(x[0]), x)[1]

    plain, scanned, x = Leaky(), Scanned(), torch.randn(40, 3, 4)
    scanned.load_state_dict(plain.state_dict())
    found, expected = (str(bt.gradient_flow(model, x)) for model in (bt.accelerate(plain), scanned))
    line = Leaky.forward.__code__.co_firstlineno + 2
    assert f"test_models.py:{line}" in found
    assert [word for word in found.split() if word[0].isdigit()] == [
        word for word in expected.split() if word[0].isdigit()
    ]
