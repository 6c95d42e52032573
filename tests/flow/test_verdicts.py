"""States that carry nothing must not hide a vanishing gradient, and advice must be possible to follow."""

import re

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

import backthrough as bt
from backthrough.cells import LSTM
from backthrough.flow import FlowWatch, Probe, advise, jacobians


class Extra(LSTM):
    """An LSTM with a third state, which shifts its input."""

    states = ("h", "c", "e")

    @property
    def state_sizes(self):
        return self.hidden_size, self.hidden_size, self.input_size

    def forward(self, x, h, c, e):
        return *super().forward(x + e, h, c), e


class Clock(Extra):
    def forward(self, x, h, c, e):
        return *LSTM.forward(self, x, h, c), e + 1


class Total(Extra):
    def forward(self, x, h, c, e):
        return *LSTM.forward(self, x, h, c), e + x


@pytest.mark.parametrize("cell", [Extra, Clock, Total])
@pytest.mark.parametrize("width", [128, 2])
@pytest.mark.filterwarnings("ignore:The states of")
def test_a_state_that_carries_nothing_changes_no_curve(curve, monkeypatch, cell, width):
    monkeypatch.setattr(jacobians, "EXACT_WIDTH", width)
    layer, plain = (bt.nn.Recurrent(kind, 2, 3).double() for kind in (cell, "lstm"))
    plain.load_state_dict(layer.state_dict())
    x = torch.randn(30, 2, 2).double()
    found, expected = bt.gradient_flow(layer, x), bt.gradient_flow(plain, x)
    for measure in "state", "loss", "input", "carry":
        assert_allclose(curve(found, measure), curve(expected, measure), atol=1e-9 if width > 2 else 0.05)
    assert found.advice() == expected.advice() and "chrono" in found.advice()[0]


def test_the_advice_for_a_cell_with_a_constant_state_can_be_followed():
    layer, x = bt.nn.Recurrent(Extra, 2, 8), torch.randn(60, 2, 2)
    bt.initialise(layer, "chrono", steps=60)
    assert bt.gradient_flow(layer, x).summary()["gradient"].item() == "holds"


def test_a_sum_that_the_loss_reads_counts():
    layer, x = bt.nn.Recurrent(Total, 2, 3), torch.randn(60, 2, 2)
    flow = bt.gradient_flow(layer, x, loss=lambda result: result[1][2].sum())
    assert flow.summary()[["gradient", "reach"]].to_numpy().tolist() == [["holds", 59]]


class Leaky(bt.Cell):
    """Marks a gate, but not one on its memory, and has no recurrent matrix."""

    def __init__(self, input_size, hidden_size, factor=0.5):
        super().__init__(input_size, hidden_size)
        self.from_x, self.factor = nn.Linear(input_size, hidden_size), factor

    def forward(self, x, h):
        return self.factor * h + self.gate("i", self.from_x(x).sigmoid())


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (lambda: bt.nn.Recurrent(Leaky, 2, 3), "no gate marked"),
        (lambda: bt.nn.Recurrent(Leaky, 2, 3, factor=2), r"Clip the gradient\.$"),
        (lambda: nn.GRU(2, 3, bias=False), "has no bias"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.GRU(2, 3), "weight_hh_l0"), "computed from others"),
    ],
)
def test_no_scheme_is_advised_that_does_not_apply(layer, expected):
    (advice,) = bt.gradient_flow(layer(), torch.randn(60, 2, 2)).advice()
    assert re.search(expected, advice) and "bt.initialise" not in advice


def test_the_advice_leaves_out_a_layer_that_would_be_refused():
    model = nn.Sequential(nn.GRU(2, 3))
    model.forward = lambda x: model[0](x)
    model.append(nn.GRU(2, 3, bias=False))
    (call,) = re.findall("`(.*)`", bt.gradient_flow(model, torch.randn(60, 2, 2)).advice()[0])
    eval(call, {"bt": bt, "model": model})
    assert bt.gradient_flow(model, torch.randn(60, 2, 2)).summary()["gradient"].item() == "holds"


@pytest.mark.parametrize(
    ("factor", "expected"), [(0.5, "`--cells gru,lstm --init chrono`"), (2, r"`--clip 0.25`\.")]
)
def test_a_comparison_advises_no_scheme_that_does_not_apply(factor, expected):
    watch = FlowWatch(bt.nn.Recurrent(Leaky, 2, 3, factor=factor), Probe(inputs=(torch.randn(40, 2, 2),)))
    assert re.search(expected, advise({"leaky": watch.finish()}, best="leaky")[0])


def test_a_matrix_memory_that_keeps_only_unwritten_directions_has_a_short_reach():
    layer, x = bt.nn.Recurrent("deltanet", 2, 4).double(), torch.randn(60, 2, 2).double()
    nn.init.zeros_(layer.cells[0].to_qk.weight)  # Every step overwrites the same key.
    flow = bt.gradient_flow(layer, x, loss=lambda result: result[0][-1, :, 0].sum())
    assert flow.summary()["reach"].item() < 30 and "oldest inputs" in flow.advice()[0]
    record = FlowWatch(layer, Probe(inputs=(x,), loss=lambda result: result[0][-1, :, 0].sum())).finish()
    assert "deltanet dies beyond" in advise({"deltanet": record}, best="deltanet")[0]
