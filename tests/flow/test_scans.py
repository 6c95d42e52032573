"""Gradient flow along `bt.scan`."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import backthrough as bt
from backthrough.flow import jacobians


class Scanning(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run, self.parts = run, nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.run(*inputs)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("lengths", [None, torch.tensor([7, 2, 5])])
@pytest.mark.parametrize("width", [128, 2])
@pytest.mark.filterwarnings("ignore:The states of")
def test_a_scan_over_a_cell_gives_the_curves_of_its_layer(curve, monkeypatch, reverse, lengths, width):
    monkeypatch.setattr(jacobians, "EXACT_WIDTH", width)
    layer, x = bt.nn.Recurrent("lstm", 2, 3, bidirectional=True).double(), torch.randn(7, 3, 2).double()
    cell, zeros = layer.cells[reverse], torch.zeros(3, 3).double()

    def step(state, x):
        h, c = cell(x, state["h"], state["c"])
        return {"c": c, "h": h}, h

    model = Scanning(lambda x: bt.scan(step, {"h": zeros, "c": zeros}, x, reverse, lengths)[1], cell=cell)
    found = bt.gradient_flow(model, x, loss=torch.sin)
    expected = bt.gradient_flow(
        layer, x, None, lengths, loss=lambda result: result[0].chunk(2, -1)[reverse].sin()
    )
    assert found.summary()["layer"].tolist() == ["scan"]
    for measure in "state", "h/c0", "c/h0", "loss", "input":
        for column in "log10", "q25":
            theirs = curve(expected, measure, "l0_reverse" if reverse else "l0", column)
            assert_allclose(curve(found, measure, column=column), theirs, atol=1e-9)


def test_a_scan_does_not_underflow_and_its_constants_and_clocks_do_not_count(curve):
    def step(state, x):
        h, constant, clock, count = state
        return (h / 1024 + constant * x, constant, clock + 0.1, count + 1), None

    first = torch.zeros(2, 4, 4), torch.ones(2, 1, 1), torch.zeros(2), 0 * torch.arange(2)
    flow = bt.gradient_flow(Scanning(lambda x: bt.scan(step, first, x)[0][0].sum()), torch.randn(30, 2, 4, 4))
    assert_allclose(curve(flow, "state"), np.arange(1, 31) * np.log10(2**-10), atol=1e-5)
    assert_allclose(curve(flow, "input"), np.log10(4) + np.arange(30) * np.log10(2**-10), atol=1e-5)
    (advice,) = flow.advice()
    assert "scan vanishes across 30 steps" in advice and "bt.initialise" not in advice


def test_a_first_axis_that_the_step_mixes_is_no_batch(curve):
    weight = torch.randn(4, 4).double()
    model = Scanning(lambda h: bt.scan(lambda h, _: (weight @ h, h), h, 6)[0])
    flow = bt.gradient_flow(model, torch.randn(4).double())
    expected = [float(torch.linalg.matrix_norm(weight.matrix_power(t), 2).log10()) for t in range(1, 7)]
    assert_allclose(curve(flow, "state"), expected, atol=1e-9)
    assert "input" not in set(flow.to_frame()["measure"])


@pytest.mark.filterwarnings("ignore:Running on the reference loop")
def test_the_gradient_reaches_an_encoder_through_what_the_step_closes_over(curve):
    encoder, cell = nn.GRU(2, 3).double(), nn.GRUCell(3, 3).double()

    def translate(x):
        memory = encoder(x)[0]

        def step(h, _):
            h = cell(((memory * h).sum(-1, keepdim=True).softmax(0) * memory).sum(0), h)
            return h, h

        return bt.scan(step, torch.zeros(1, 3).double(), 40)[1][-1]

    x = torch.randn(5, 1, 2).double().requires_grad_()
    flow = bt.gradient_flow(Scanning(translate, encoder=encoder, cell=cell), x)
    assert flow.summary()["layer"].tolist() == ["parts.encoder.l0", "scan"]
    (slope,) = torch.autograd.grad(translate(x).sum(), x)
    assert_allclose(curve(flow, "input"), slope[:, 0].norm(dim=-1).log10().flip(0), atol=1e-9)
    assert '`bt.initialise(model, "chrono", steps=40)`' in flow.advice()[0]


def test_a_state_that_changes_its_shape_is_refused():
    model = Scanning(lambda x: bt.scan(lambda h, x: (h + x, None), torch.zeros(3), x)[0])
    with pytest.raises(bt.InputError, match="changes the form, shape or type of its state, so its gradient"):
        bt.gradient_flow(model, torch.randn(4, 2, 3))
