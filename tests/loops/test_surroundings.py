"""State that a step reaches by a side door, and whatever else happens in the process while it is captured."""

import importlib
import signal
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from loop_checks import assert_same, check, sample
from torch import nn
from torch.nn.utils import parametrize

import backthrough as bt
from backthrough.loops import capture, proof
from backthrough.loops.symbolic import audit, indexing, tape


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.gain = nn.Linear(4, 4), 1.0

    def forward(self, x, w):
        h, hs = torch.zeros(3, 4), []
        for t in range(len(x)):
            h = torch.tanh(self.inner(h) + self.gain * x[t])
            hs.append(h)
        return torch.stack(hs)


def test_a_cached_weight_is_dropped_out_once():
    class Cached(Net):
        def forward(self, x, w):
            with parametrize.cached():
                return super().forward(x, w)

    model = Cached()
    parametrize.register_parametrization(model.inner, "weight", nn.Dropout(0.5))
    assert "Compiled" in check(model)


@pytest.mark.parametrize("statement", ["from .state import box", "import side.state; box = side.box"])
def test_state_behind_an_import_in_a_helper(statement, tmp_path, monkeypatch):
    (package := tmp_path / "side").mkdir()
    (package / "__init__.py").write_text("box = [0]")
    (package / "state.py").write_text("box = [0]")
    (package / "model.py").write_text(
        f"def tick():\n    {statement}\n    box[0] += 1\n    return box[0]\n"
        "def run(x, w):\n    h = x[0]\n    for row in x:\n        h = 0.5 * h + row\n"
        "        tick()\n    return tick()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        importlib.import_module("side.state")
        assert bt.accelerate(importlib.import_module("side.model").run)(*sample()) == 41
    finally:
        for name in ("side", "side.state", "side.model"):
            sys.modules.pop(name, None)


def test_what_another_thread_sets_during_the_step_stays_set(monkeypatch):
    model, enter, result = bt.accelerate(Net()), tape.Tape.enter, [torch.ones(1)]

    def set_up():
        model.gain, model.extra = 2.0, result
        model.eval()

    def interrupted(*args):
        monkeypatch.setattr(tape.Tape, "enter", enter)
        (thread := threading.Thread(target=set_up)).start()
        thread.join()
        return enter(*args)

    monkeypatch.setattr(tape.Tape, "enter", interrupted)
    model(*sample())
    assert (model.gain, model.training, model.inner.training) == (2.0, False, False)
    assert model.extra is result


LOG = []


def test_a_list_that_is_only_appended_to_stays_in_its_attribute_or_global():
    class Logging(Net):
        def forward(self, x, w):
            h = torch.zeros(3, 4)
            for row in x:
                h = torch.tanh(self.inner(h) + row)
                self.log.append(h)
                LOG.append(1)
            return h

    model, lists = bt.accelerate(Logging()), ([], LOG)
    model.log = lists[0]
    for calls in (1, 2, 3):
        last = model(*sample())
        assert model.log is lists[0] and LOG is lists[1] and "Compiled" in bt.explain(model)
        assert len(model.log) == len(LOG) == 40 * calls and model.log[-1] is last


class Shared(Net):
    """The step only reads the first three containers, and writes into the others."""

    def __init__(self):
        super().__init__()
        self.jobs, self.table, self.queue, self.log, self.last = [0], {"gain": 1.0}, deque(), [], {"h": None}

    def forward(self, x, w):
        h = torch.zeros(3, 4)
        for t in range(len(x)):
            self.log.append(t)
            self.last["h"] = h = torch.tanh(self.inner(h) + self.table["gain"] * x[t])
            if self.jobs is None or self.queue is None:
                break
            h = 0.5 * h
        return h

    def note(self, number):
        self.jobs.append(number)
        self.queue.append(number)
        self.log.append(str(number))
        self.table[number] = self.last[number] = number
        self.inner.register_buffer(f"b{number}", None)


@pytest.mark.parametrize("place", [(tape.Tape, "enter"), (proof._Twins, "twin")])
@pytest.mark.parametrize("first", [0, 3, 6, 9])
def test_what_another_thread_puts_in_a_container_stays_there(place, first, monkeypatch):
    """The other thread strikes in the middle of one of PyTorch's calls, in each try at the step in turn."""
    model, original, calls, notes = bt.accelerate(Shared()), getattr(*place), [], []
    given = sample()

    def interrupted(*args):
        calls.append(None)
        if first < len(calls) <= first + 2:
            notes.append(len(calls))
            pool.submit(model.note, len(calls)).result()
        return original(*args)

    monkeypatch.setattr(capture, "_shared", {})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        monkeypatch.setattr(*place, interrupted)
        results = [model(*given) for _ in range(4)]
    assert notes and "Compiled" in bt.explain(model)
    assert model.jobs[1:] == [*model.queue] == [*model.table][1:] == [*model.last][1:] == notes
    assert [*model.inner._buffers] == [f"b{number}" for number in notes]
    assert [each for each in model.log if type(each) is str] == [*map(str, notes)]
    assert [each for each in model.log if type(each) is not str] == [*range(40)] * 4
    assert_same(results, [Shared.forward(model, *given)] * 4)


def test_a_signal_during_the_step_is_handled(monkeypatch):
    seen, call, waiting = [], audit.Audit.call, [signal.SIGTERM]
    # This function passes for the package's own, so that only the handler's call is audited.
    space = {"__name__": "backthrough.test", "signal": signal, "waiting": waiting}
    send = eval(
        "lambda step: lambda item: (waiting and signal.raise_signal(waiting.pop()), step(item))[1]", space
    )
    monkeypatch.setattr(audit.Audit, "call", lambda self, step, item: call(self, send(step), item))
    before = signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
    try:
        bt.accelerate(Net())(*sample())
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [signal.SIGTERM]


def test_a_fault_in_the_capture_is_caught_by_pythons_own_steps(monkeypatch):
    rows = indexing.Rows.all
    monkeypatch.setattr(indexing.Rows, "all", lambda *args: rows(*args).flip(0))
    assert "other values than its capture" in check(Net())


def filling(x, w):
    h, out = torch.zeros(3, 4), torch.empty_like(x)
    for t in range(len(x)):
        h = torch.tanh(h @ w + x[t])
        out[t] = 2 * h
    return out


def test_a_fault_in_what_is_written_is_caught_too(monkeypatch):
    write = indexing.Rows.write
    monkeypatch.setattr(indexing.Rows, "write", lambda *args: write(*args[:-1], -args[-1]))
    assert "other values than its capture" in check(filling)


@pytest.mark.parametrize("subject", [Net(), filling])
def test_a_fault_in_the_gradients_alone_is_caught_too(subject, monkeypatch):
    rows = indexing.Rows.all

    def halved(self, tensor, steps):
        found = rows(self, tensor, steps)
        return (found + found.detach()) / 2 if tensor.is_leaf and tensor.requires_grad else found

    monkeypatch.setattr(indexing.Rows, "all", halved)
    assert "other gradients than its capture" in check(subject)


def test_the_comparison_with_python_fires_no_hook_of_the_users():
    (x, w), seen = sample(), []
    for tensor in (x, scaled := w * 1):
        tensor.register_hook(seen.append)
    bt.accelerate(filling)(x, scaled)
    assert not seen


def test_a_function_that_is_too_deep_to_rewrite(tmp_path):
    (file := tmp_path / "deep.py").write_text(
        f"def run(h):\n    for _ in range(20):\n        h = {' + '.join(['h'] + ['1'] * 400)}\n    return h\n"
    )
    exec(compile(file.read_text(), str(file), "exec"), space := {"__name__": "deep"})
    assert bt.accelerate(space["run"])(0) == 8000
