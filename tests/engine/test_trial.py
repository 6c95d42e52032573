"""Kernels with a planted fault never run, right ones always do, and the trial leaves no trace."""

import copy
import warnings
from unittest.mock import Mock

import pytest
import torch
from engine.test_chained_products import Chained
from layer_checks import (
    assert_close,
    launches,
    plain_scan,
    real_threads,
    results_and_gradients,
    scan_results,
    twins,
)
from paper_steps import Spike
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import backthrough as bt
from backthrough.engine import plans
from backthrough.engine.cpu import groups, schedule, sequences
from backthrough.engine.cpu.codegen import levels, sequence, step
from backthrough.engine.cpu.codegen.pointwise import EMITTERS
from backthrough.engine.cpu.tiling import Tiling
from backthrough.engine.ir.chain_rules import CHAIN_RULES
from backthrough.engine.ir.operations import Pointwise
from backthrough.engine.tracing.formulas import FORMULAS
from backthrough.engine.trial import judging, outcomes
from backthrough.nn import dropin
from backthrough.structure import Recursive, from_nested

pytestmark = pytest.mark.usefixtures("new_machine")


class Step(nn.Module):
    def __init__(self, function, width=8):
        super().__init__()
        self.function, self.layer, self.gain = (
            function,
            nn.Linear(width, width),
            nn.Parameter(torch.ones(width)),
        )

    def forward(self, h, x):
        h = self.function(self, h, x)
        return h, h[..., 0]


def plain(self, h, x):
    return torch.tanh(self.layer(h) * self.gain + x)


def told_by(call):
    with warnings.catch_warnings(record=True, action="always") as told, launches() as calls:
        found = call()
    return found, [str(each.message) for each in told], calls.call_count


def assert_caught(module, state, xs, cause, scan=bt.scan):
    """The user gets the plain loop's results, and one warning that asks for a report."""
    found, (told,), launched = told_by(lambda: [scan_results(scan, module, state, xs) for _ in range(2)])
    assert cause in told and "please report it" in told and not launched
    assert_close(found[1], scan_results(scan, module, state, xs, torch.float64, plain=True))


def merge_neighbouring_products(monkeypatch):
    def merged(*arguments, schedule_step=schedule._schedule):
        made, stages = schedule_step(*arguments), []
        for stage in made.stages:
            products = stages.pop().products if stages and not stages[-1].sweeps else []
            stages.append(stage._replace(products=products + stage.products))
        made.stages = stages
        return made

    monkeypatch.setattr(schedule, "_schedule", merged)


def test_products_that_odd_steps_run_out_of_order_are_caught(monkeypatch):
    merge_neighbouring_products(monkeypatch)
    # The call's one step is an even one, and would be right.
    assert_caught(Chained(8, 128, 32), torch.zeros(1, 128), torch.zeros(1, 1, 8), "differs")


@pytest.mark.slow
def test_products_that_a_crew_runs_with_no_barrier_are_caught(monkeypatch):
    merge_neighbouring_products(monkeypatch)
    monkeypatch.setattr(Tiling, "alternates", False)
    assert_caught(Chained(8, 256, 128), torch.zeros(2, 256), torch.randn(3, 2, 8), "order in which threads")


def test_a_wrong_tracing_is_caught_though_its_program_has_passed_for_another_step(monkeypatch):
    given = torch.zeros(3, 8), torch.randn(4, 3, 8)
    scan_results(bt.scan, Step(lambda _, h, x: h.sin() + x), *given)
    monkeypatch.setitem(FORMULAS, "atan", FORMULAS["sin"])
    assert_caught(Step(lambda _, h, x: h.atan() + x), *given, "an output differs")


def test_a_wrong_derivative_is_caught(monkeypatch):
    monkeypatch.setitem(CHAIN_RULES, Pointwise.TANH, lambda d, y, x: (d * (1 - y * y * 0.99),))
    assert_caught(Step(plain), torch.zeros(3, 8), torch.randn(4, 3, 8), "a gradient differs")


def test_a_fault_behind_a_weight_that_starts_at_zero_is_caught(monkeypatch):
    monkeypatch.setitem(EMITTERS, Pointwise.ERF, EMITTERS[Pointwise.TANH])
    module = Step(lambda self, h, x: x + self.layer(h.erf()))
    nn.init.zeros_(module.layer.weight)
    with torch.no_grad():
        _, (told,), launched = told_by(lambda: bt.scan(module, torch.zeros(3, 8), torch.zeros(4, 3, 8)))
    assert "an output differs" in told and not launched


def test_a_read_of_memory_that_was_never_cleared_is_caught(monkeypatch):
    monkeypatch.setattr(step.Tile, "_clear_targets", lambda tile: None)
    module = Step(lambda _, h, x: x + h.sum(1, keepdim=True).sin(), 20)
    assert_caught(module, torch.zeros(3, 20), torch.randn(1, 3, 20), "differs")


@pytest.mark.slow
def test_gradients_that_are_lost_only_past_many_rows_are_caught(monkeypatch):
    def flush(worker, flush=sequence._Worker._flush):
        with worker.code.when(worker.waiting.get() > sequence.WAITING_ROWS - 48):
            worker.waiting.set(worker.waiting.get() - 1)
        flush(worker)

    monkeypatch.setattr(sequence._Worker, "_flush", flush)
    assert_caught(Step(plain), torch.zeros(2, 8), torch.randn(2, 2, 8), "a gradient differs")


@pytest.mark.slow
def test_a_wrong_checkpoint_is_caught(monkeypatch):
    def replay(worker, start, stop, count, replay=sequence._Worker._replay):
        replay(worker, start, stop, count)
        with worker.code.when(start > 0):
            worker.code.store(
                worker.checkpoints.get() + -worker.driver.tiling.tape_width, worker.code.vector(9)
            )

    monkeypatch.setattr(sequence._Worker, "_replay", replay)
    module = Step(lambda _, h, x: torch.tanh(h * x[:, :, None] + x[:, None]))
    assert_caught(module, torch.zeros(2, 32, 32), torch.randn(2, 2, 32), "a gradient differs")


@pytest.mark.slow
def test_spare_lanes_that_get_a_gradient_are_caught(monkeypatch):
    together = groups.GroupedKernels._together
    monkeypatch.setattr(groups.GroupedKernels, "_together", lambda self, x, spare=None: together(self, x))
    module = Step(lambda self, h, x: torch.tanh(h * self.gain + x), 1)
    assert_caught(module, torch.zeros(16, 1), torch.randn(2, 16, 1), "a gradient differs")


@pytest.mark.slow
def test_threads_that_add_to_one_sum_are_caught(monkeypatch):
    """In turn they give the right sum, and only its rounding tells of the race."""

    def work(driver, code, call, worker, packed, sums, memory, work=sequence.SequenceDriver.work):
        work(driver, code, call, worker, packed, packed + driver.layout.packed_size, memory)

    monkeypatch.setattr(sequences.SequenceDriver, "work", work)
    assert_caught(Step(plain), torch.zeros(2, 8), torch.randn(2, 2, 8), "order in which threads work")


@pytest.mark.slow
def test_each_kind_of_call_has_a_trial_of_its_own(monkeypatch):
    """This fault spoils only sequences of unequal length."""

    def look_up(worker, table, index, default, look_up=sequence._Worker._look_up):
        return default if table is sequence.Field.ORDER else look_up(worker, table, index, default)

    monkeypatch.setattr(sequence._Worker, "_look_up", look_up)
    module, given = Step(plain), (torch.zeros(3, 8), torch.randn(4, 3, 8))
    assert told_by(lambda: scan_results(bt.scan, module, *given))[1:] == ([], 2)
    assert_caught(module, *given, "differs", lambda *each: bt.scan(*each, lengths=[4, 4, 4]))


@pytest.mark.slow
def test_cells_drop_in_layers_and_tree_cells_are_tried_too(monkeypatch):
    monkeypatch.setitem(EMITTERS, Pointwise.TANH, EMITTERS[Pointwise.ERF])
    monkeypatch.setattr(dropin, "_standard", dropin._standard.__wrapped__)
    forest, x = from_nested([("f", "a", "b")]), torch.randn(6, 3, 4)
    layers = bt.nn.Recurrent("gru", 4, 5), twins("LSTM", 4, 5)[0], Recursive("child-sum", 4, 5)
    for layer in layers:

        def run(layer):
            if isinstance(layer, Recursive):
                return results_and_gradients(layer, x[0], call=lambda rows: layer(forest, rows))
            return results_and_gradients(layer, x)

        found, (told,), launched = told_by(lambda layer=layer: run(layer))
        assert "failed their trial" in told and "failed their trial" in bt.explain(layer) and not launched
        assert_close(found, run(copy.deepcopy(layer).double()))


@pytest.mark.slow
def test_a_child_with_several_parents_is_tried_though_the_call_has_none(monkeypatch):
    def link(dag, link=levels._Dag.link_edges):
        link(dag)
        earlier = dag.fields.read(levels.Field.BOARDS + levels.Board.EARLIER_EDGE, levels.POINTER)
        with dag.fields.code.loop(0, dag.read(levels.Field.STARTS, dag.nodes)) as edge:
            earlier.write(edge, dag.fields.code.integer(levels.NONE))

    monkeypatch.setattr(levels._Dag, "link_edges", link)
    layer, forest = Recursive("rnn", 4, 5), from_nested([("f", "a", "b")])
    _, (told,), launched = told_by(lambda: layer(forest, torch.randn(3, 4)))
    assert "a gradient differs" in told and not launched


def test_an_outcome_is_kept_for_other_batches_lengths_and_processes(monkeypatch):
    monkeypatch.setattr(outcomes, "judge", judge := Mock(side_effect=outcomes.judge))
    for steps, batch in (4, 3), (9, 3), (2, 70):
        scan_results(bt.scan, Step(plain), torch.zeros(batch, 8), torch.randn(steps, batch, 8))
        outcomes._passed.clear()
        plans._histories.clear()
    assert judge.call_count == 1


def test_the_trial_leaves_no_trace():
    layer, generator, hook = nn.Linear(8, 8), torch.Generator().manual_seed(1), Mock(return_value=None)
    memory = layer(torch.ones(3, 8))
    memory.retain_grad()
    layer.weight.register_hook(hook)

    def noisy(h, x):
        return layer(h) + memory * torch.rand(3, 8, generator=generator) + torch.randn_like(x), h

    def outputs(scan):
        torch.manual_seed(0), generator.manual_seed(0)
        return (
            scan(noisy, torch.zeros(3, 8), torch.zeros(4, 3, 8)),
            torch.rand(2),
            torch.rand(2, generator=generator),
        )

    found, told, launched = told_by(lambda: outputs(bt.scan))
    assert (told, launched, hook.called, memory.grad, layer.weight.grad) == ([], 1, False, None, None)
    assert_close(found, outputs(plain_scan))


def test_the_trial_stays_out_of_what_the_caller_has_entered():
    module, state, xs = Step(plain), torch.zeros(3, 8), torch.randn(4, 3, 8)
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with torch.inference_mode(), Watching():
        assert told_by(lambda: bt.scan(module, state.clone(), xs.clone()))[1:] == ([], 1)
    assert seen.count(torch.ops.aten.tanh.default) <= 1  # The recording may make one call.
    found = scan_results(lambda *each: checkpoint(bt.scan, *each, use_reentrant=False), module, state, xs)
    assert_close(found, scan_results(plain_scan, module, state, xs))


@pytest.mark.parametrize(
    ("function", "xs"),
    [
        pytest.param(lambda _, h, x: h + (-x).log(), -torch.rand(4, 3, 8) - 0.1, id="negative domain"),
        pytest.param(lambda _, h, x: h + (-x).sqrt().detach(), torch.zeros(4, 3, 8), id="edge of the domain"),
        pytest.param(lambda _, h, x: h + x, torch.full((4, 3, 8), torch.nan), id="missing values"),
        pytest.param(lambda _, h, x: h.maximum(x), torch.full((4, 3, 8), torch.inf), id="infinity"),
        pytest.param(lambda _, h, x: (h * 90 + x).sin(), torch.randn(4, 3, 8), id="chaos"),
        pytest.param(
            lambda _, h, x: ((1e-4 * (x + h)).exp() - 1) * 1e4, torch.randn(4, 3, 8), id="cancellation"
        ),
        pytest.param(
            lambda self, h, x: h * self.gain.sum().item() / 9 + x, torch.randn(4, 3, 8), id="read weight"
        ),
        pytest.param(
            lambda self, h, x: h * Spike.apply(self.gain, 2.0) + x, torch.randn(4, 3, 8), id="custom weight"
        ),
    ],
)
def test_right_kernels_pass_on_awkward_steps_and_data(function, xs):
    assert told_by(lambda: scan_results(bt.scan, Step(function), torch.zeros(3, 8), xs))[1:] == ([], 2)


@pytest.mark.slow
def test_an_operator_of_pytorchs_that_adds_in_any_order_is_not_taken_for_a_race():
    table, places = nn.Parameter(torch.randn(2, 512)), torch.randint(2, (4, 300))
    with real_threads(3):
        assert told_by(lambda: bt.scan(lambda h, x: (h * table[x], h), torch.randn(300, 512), places))[
            1:
        ] == ([], 1)


def test_a_fault_is_caught_though_the_first_calls_weights_are_nan(monkeypatch):
    monkeypatch.setitem(EMITTERS, Pointwise.TANH, EMITTERS[Pointwise.ERF])
    module = Step(plain)
    nn.init.constant_(module.gain, torch.nan)
    with torch.no_grad():
        _, (told,), launched = told_by(lambda: bt.scan(module, torch.zeros(3, 8), torch.randn(4, 3, 8)))
    assert "an output differs" in told and not launched


def test_a_nan_in_the_trials_own_padding_is_no_anomaly():
    module = Step(lambda self, h, x: self.gain * h + self.gain * (x / x.square().sum(1, True)))
    with torch.autograd.set_detect_anomaly(True):
        _, told, launched = told_by(
            lambda: bt.scan(module, torch.zeros(3, 8), torch.ones(4, 3, 8), lengths=[4] * 3)
        )
        assert torch.is_anomaly_enabled()
    assert launched and not told


def test_a_counter_that_leaves_its_table_only_in_the_trial_is_not_blamed_on_the_call():
    table = torch.arange(3.0)
    (_, ys), (told,), _ = told_by(lambda: bt.scan(lambda t, _: (t + 1, table[t]), torch.tensor([0]), 3))
    assert "in a trial of 5 steps" in told and ys.flatten().tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_another_attempt_has_other_values_in_every_type(dtype):
    row = torch.randn(100).to(dtype)
    assert (judging._shaken(row, torch.Generator().manual_seed(0)) != row).sum() > 50


def test_a_fresh_weight_that_a_custom_backward_half_holds_raises_no_alarm():
    class Gentle(torch.autograd.Function):
        @staticmethod
        def forward(ctx, v, gain):
            ctx.save_for_backward(v)
            ctx.gain = gain
            return (v > gain).to(v.dtype)

        @staticmethod
        def backward(ctx, gradient):
            return gradient / (1 + ctx.gain * ctx.saved_tensors[0].abs()), None

    module = Step(lambda self, h, x: x + self.layer(Gentle.apply(h, self.gain)))
    _, told, launched = told_by(lambda: bt.scan(module, torch.zeros(3, 8), torch.randn(4, 3, 8)))
    assert launched and not told
