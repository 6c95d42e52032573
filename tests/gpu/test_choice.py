"""Kernels run only within their scope, and only after they have passed their trial."""

import warnings
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch
from compare.test_devices import ELSEWHERE, PretendedDevice, away
from gpu_checks import DEVICE, INTERPRETED, Stepper, kernels_watched, moved
from layer_checks import assert_close
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import backthrough as bt
from backthrough.engine import backend, plans
from backthrough.engine.gpu import timing, writer
from backthrough.engine.gpu.sequences import TritonKernels
from backthrough.engine.gpu.timing import seconds
from backthrough.engine.ir.operations import Pointwise
from backthrough.engine.layout import Layout
from backthrough.engine.trial import outcomes
from backthrough.nn import stepping


class NotOnTheCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return False if func == torch.Tensor.is_cpu.__get__ else func(*args, **(kwargs or {}))


def new_layer(cell="mingru", hidden=3):
    torch.manual_seed(0)
    return bt.nn.Recurrent(cell, 2, hidden).to(DEVICE), moved(torch.randn(3, 2, 2))


def warnings_of_two_calls(layer, x):
    """Call a layer as on a GPU, check its results, and return what the user is told."""
    with bt.reference():
        expected = layer(x)
    with warnings.catch_warnings(record=True) as told, NotOnTheCpu() if INTERPRETED else nullcontext():
        warnings.simplefilter("always", UserWarning)
        for _ in range(2):
            assert_close(layer(x), expected)
    return [str(each.message) for each in told if each.category is UserWarning]


def start_anew(launches):
    """A new process has only the cache on disk."""
    backend.backend_for.cache_clear()
    outcomes._faults.clear()
    outcomes._passed.clear()
    launches.reset_mock()


def test_right_kernels_pass_once_and_leave_the_generator_alone(monkeypatch, launches):
    (layer, x), fault = new_layer(), Mock(side_effect=outcomes.judge)
    monkeypatch.setattr(outcomes, "judge", fault)
    drawn = torch.get_rng_state()
    with torch.inference_mode():
        assert warnings_of_two_calls(layer, x) == []
    assert torch.equal(torch.get_rng_state(), drawn) and layer.explain().startswith("Fused: 1 Triton kernel")
    start_anew(launches)
    with torch.inference_mode():
        new_layer()[0](x)
    assert (fault.call_count, launches.call_count) == (1, 1)


def test_the_trial_stays_out_of_a_checkpoint():
    layer, x = new_layer()
    found = torch.autograd.grad(checkpoint(layer, x, use_reentrant=False)[0].sum(), [*layer.parameters()])
    with bt.reference():
        assert_close(found, torch.autograd.grad(layer(x)[0].sum(), [*layer.parameters()]))
    assert layer.explain().startswith("Fused")


@pytest.mark.parametrize(
    ("operation", "form", "cause"),
    [
        (Pointwise.SUB, "{} - {} * 1.01", "an output differs"),
        (Pointwise.NEG, "{}", "a gradient differs"),  # Only the backward kernel negates.
        (Pointwise.MUL, "tl.no_such_function({}, {})", "do not build"),
    ],
)
def test_a_planted_fault_is_rejected_with_one_warning(operation, form, cause, monkeypatch, launches):
    monkeypatch.setitem(writer.FORMS, operation, form)
    layer, x = new_layer()
    (told,) = warnings_of_two_calls(layer, x)
    assert cause in told and cause in layer.explain()
    start_anew(launches)
    assert warnings_of_two_calls(*new_layer()) == [told]
    assert launches.called == (cause == "do not build")  # Only a difference is held against them for good.


def test_slow_kernels_are_rejected(monkeypatch):
    monkeypatch.setattr(timing, "seconds", Mock(side_effect=[3.0, 2.0]))
    (told,) = warnings_of_two_calls(*new_layer())
    assert "take 1.5 times as long" in told


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("no room"), RuntimeError("CUDA error: no room")])
def test_a_passing_error_is_not_held_against_the_kernels(error, launches):
    working, launches.side_effect = launches.side_effect, error
    (told,) = warnings_of_two_calls(*new_layer())
    start_anew(launches)
    launches.side_effect = working
    assert "no room" in told and warnings_of_two_calls(*new_layer()) == [] and launches.called


def test_the_clock_runs_the_work():
    train = Mock(return_value=[moved(torch.ones(2))])
    assert 0 < seconds(train) < 1 and train.call_count == 3


@pytest.mark.filterwarnings("error:Running on the reference loop", "ignore::RuntimeWarning")
def test_a_step_that_needs_positive_input_can_be_checked():
    with kernels_watched():
        step = Stepper(lambda _, h, x: ((h * x).sqrt(), h))
        bt.scan(step, *moved((torch.ones(2, 3), torch.ones(2, 2, 3))))


def test_outside_the_scope_the_loop_runs_in_silence(launches):
    layer, x = new_layer("peephole", hidden=65)
    assert warnings_of_two_calls(layer, x) == [] and not launches.called
    assert (
        layer.explain()
        == "Reference loop: the step of Peephole has more recurrent weights than fit on the chip."
    )


@pytest.mark.filterwarnings("error::UserWarning")
def test_who_asks_for_a_gpus_kernels(monkeypatch):
    """The meta device stands in for a GPU on a machine without Triton."""
    monkeypatch.setitem(backend._MODULES, "meta", "never imported")
    monkeypatch.setattr(backend, "find_spec", lambda name: None)
    layer, x = bt.nn.Recurrent("mingru", 2, 3, device="meta"), torch.empty(2, 1, 2, device="meta")
    assert layer(x)[0].shape == (2, 1, 3) and "need Triton" in layer.explain()
    assert "on the CPU" in bt.explain(bt.nn.GRU(2, 3, device="meta"))

    # With Triton, a standard cell asks only for what cuDNN cannot do.
    find_plan, native = (
        Mock(return_value="no plan"),
        Mock(return_value=([x.new_empty(2, 1, 3)], [x.new_empty(1, 3)])),
    )
    monkeypatch.setattr(backend, "backend_for", Mock(return_value=object()))
    for name, stand_in in ("on_cudnn", lambda cell: True), ("run_native", native), ("find_plan", find_plan):
        monkeypatch.setattr(stepping, name, stand_in)
    layer = bt.nn.Recurrent("rnn", 2, 3, device="meta")
    layer(x)
    assert (native.call_count, find_plan.call_count) == (1, 0)
    layer(x, resets=torch.empty(2, 1, device="meta"))
    assert (native.call_count, find_plan.call_count) == (1, 1)


@pytest.mark.skipif(not INTERPRETED, reason="a real GPU refuses mixed tensors in every test")
@pytest.mark.parametrize("cell", ["mamba", "slstm"])
def test_no_tensor_is_left_behind(cell, launches, no_trial):
    cell = new_layer(cell)[0].cells[0]
    program = stepping.find_plan(cell, plans.survey(cell)).kernels.program
    layout, launches.side_effect = Layout.padded(3, 2, torch.tensor([1, 3])), None
    with PretendedDevice():
        kernels, arguments = (
            TritonKernels(program, ELSEWHERE),
            timing.made_up(program, layout, ELSEWHERE),
        )
        tape = kernels.new_tape(kernels.tape_size(layout))
        results, _ = kernels.forward(layout, arguments, tape)
        saved = backend.Saved(arguments, {}, tape, 0)
        gradients = kernels.backward(layout, saved, results, [True] * len(arguments))
    passed = [each for call in launches.call_args_list for each in call.args[2] if torch.is_tensor(each)]
    assert passed and all(map(away, [*passed, *results, *gradients]))
