"""A cell that the compiler cannot take still runs right, and one that changes is traced again."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from layer_checks import assert_close, launches, results_and_gradients
from paper_steps import Spike
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import backthrough as bt
from backthrough.engine.cpu.codegen.pointwise import EMITTERS
from backthrough.engine.ir.operations import Pointwise

OUTSIDE = torch.ones(3)


def cell_that(finish):
    class Mine(bt.Cell):
        def __init__(self, input_size, hidden_size):
            super().__init__(input_size, hidden_size)
            self.read, self.leak = nn.Linear(input_size, hidden_size), 0.5

        def forward(self, x, h):
            return finish(self.read(x) + self.leak * h)

    return Mine


def assert_same_as_reference(layer):
    def run():
        torch.manual_seed(0)
        return results_and_gradients(layer, torch.randn(4, 6, 2))

    with bt.reference():
        expected = run()
    assert_close(run(), expected)


class Squashed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.tanh())
    backward = staticmethod(lambda ctx, gradient: gradient.tanh())


@pytest.mark.parametrize(
    ("finish", "cause"),
    [
        (lambda y: y.logcumsumexp(1), "logcumsumexp"),
        (lambda y: y - y.mean(0), "across the batch"),
        (lambda y: y if y.sum() > 0 else -y, "branches on its data"),
        (lambda y: y + torch.poisson(y.sigmoid()), "random numbers"),
        (lambda y: y * OUTSIDE, "not one of the cell's parameters"),
        (Squashed.apply, "custom autograd.Function"),
    ],
)
def test_an_unsupported_step_warns_once_and_runs_on_the_reference(finish, cause):
    layer = bt.nn.Recurrent(cell_that(finish), 2, 3)
    with pytest.warns(UserWarning, match=cause) as caught, launches() as calls:
        assert_same_as_reference(layer)
        assert_same_as_reference(layer)
    assert (len(caught), calls.call_count) == (1, 0)
    assert layer.explain().startswith("Reference loop: the step of Mine")
    with pytest.raises(bt.InputError, match=cause):
        bt.check_cell(cell_that(finish), 2, 3)


@pytest.mark.parametrize(
    "finish",
    [lambda y: nn.functional.dropout(y, 0.3) + torch.randn_like(y), lambda y: Spike.apply(y, 2.0) + y],
)
def test_noise_and_surrogate_gradients_compile_in_a_cell(finish):
    bt.check_cell(cell_that(finish), 2, 3)
    layer, x = bt.nn.Recurrent(cell_that(finish), 2, 3), pack_sequence([torch.randn(4, 2), torch.randn(2, 2)])
    found = []
    for path in nullcontext, bt.reference:
        torch.manual_seed(0)
        with path():
            found.append(results_and_gradients(layer, x))
    assert_close(*found)


def test_a_step_that_keeps_notes_on_its_cell_is_not_compiled():
    class Counting(cell_that(torch.tanh)):
        def forward(self, x, h):
            self.last = h
            return super().forward(x, h)

    assert "sets attributes" in bt.nn.Recurrent(Counting, 2, 3).explain()


def test_a_changed_attribute_or_a_new_hook_takes_effect():
    layer = bt.nn.Recurrent(cell_that(torch.tanh), 2, 3)
    for layer.cells[0].leak in 0.5, 0.9:
        assert layer.explain().startswith("Fused")
        assert_same_as_reference(layer)
    layer.cells[0].read.register_forward_hook(lambda module, arguments, result: 2 * result)
    with pytest.warns(UserWarning, match="hooks"):
        assert_same_as_reference(layer)


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda y: (y, y), "one tensor for each of its states"),
        (lambda y: y[:, :2], "A state keeps its shape"),
        (lambda y: y.absent, "does not run: AttributeError"),
        (torch.log, "own code gives NaN"),
    ],
)
def test_check_cell_names_a_cells_mistake(finish, message):
    with pytest.raises(bt.InputError, match=message):
        bt.check_cell(cell_that(finish), 2, 3)


@pytest.mark.filterwarnings("ignore:.*failed their trial")
def test_check_cell_catches_a_wrong_kernel(monkeypatch, new_machine):
    monkeypatch.setitem(EMITTERS, Pointwise.ERF, EMITTERS[Pointwise.TANH])
    with pytest.raises(bt.InputError, match="failed their trial: an output differs"):
        bt.check_cell(cell_that(torch.erf), 2, 3)


def test_recurrent_dropout_needs_a_marked_candidate():
    layer = bt.nn.Recurrent(cell_that(torch.tanh), 2, 3, recurrent_dropout=0.1)
    with warnings.catch_warnings(action="error"), pytest.raises(bt.InputError, match=r"self\.candidate"):
        layer(torch.randn(4, 6, 2))
