"""Models that step a layer or a cell themselves."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.autograd.functional import jacobian

import backthrough as bt
from backthrough.flow import jacobians


class Looping(nn.Module):
    """Threads a state through `advance(model, piece, state)`, and returns the last."""

    def __init__(self, advance, size=1, **parts):
        super().__init__()
        self.advance, self.size = advance, size
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x, state=None):
        for piece in x.split(self.size):
            state = self.advance(self, piece, state)
        return state


def last_h(state):
    return state[0].square().sum()


def assert_same_curves(found, expected):
    assert found.to_frame()["measure"].tolist() == expected.to_frame()["measure"].tolist()
    for ours, theirs in (found.to_frame(), expected.to_frame()), (found.inputs(), expected.inputs()):
        assert_allclose(ours[["step", "log10", "q25"]], theirs[["step", "log10", "q25"]], atol=1e-9)


@pytest.mark.parametrize(
    ("advance", "size"),
    [
        (lambda model, x, state: model.layer(x, state)[1], 1),
        (lambda model, x, state: model.layer(x, state)[1], 3),
        (lambda model, x, state: model.layer.step(x[0], state)[1], 1),
    ],
)
def test_a_loop_over_a_layer_gives_the_curves_of_one_call(advance, size):
    layer, x = bt.nn.Recurrent("lstm", 2, 3, 2).double(), torch.randn(8, 3, 2).double()
    whole = bt.gradient_flow(layer, x, loss=lambda result: last_h(result[1]))
    assert_same_curves(bt.gradient_flow(Looping(advance, size, layer=layer), x, loss=last_h), whole)
    assert "step" not in vars(layer)


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("width", [128, 2])
@pytest.mark.filterwarnings("ignore:The states of")
def test_a_loop_over_pytorchs_cell_gives_the_curves_of_its_layer(kind, width, monkeypatch):
    monkeypatch.setattr(jacobians, "EXACT_WIDTH", width)
    layer, cell = getattr(nn, kind)(2, 3).double(), getattr(nn, f"{kind}Cell")(2, 3).double()
    cell.load_state_dict({name.removesuffix("_l0"): weight for name, weight in layer.state_dict().items()})
    model, x = (
        Looping(lambda model, x, state: model.cell(x[0], state), cell=cell),
        torch.randn(6, 2, 2).double(),
    )
    assert_same_curves(bt.gradient_flow(model, x), bt.gradient_flow(layer, x))


def test_a_loop_over_one_of_our_cells():
    layer, x = bt.nn.Recurrent("peephole", 2, 3).double(), torch.randn(6, 2, 2).double()
    model = Looping(lambda model, x, state: model.cell(x[0], *state), cell=layer.cells[0])
    assert_same_curves(
        bt.gradient_flow(model, x, tuple(torch.zeros(2, 2, 3).double())), bt.gradient_flow(layer, x)
    )


def feeds_back(model, x, h):
    return model.cell(x[0] + 3 * model.head(h).tanh(), h)


def attends(model, x, h):
    memory = torch.linspace(-2, 2, 12).double().view(1, 4, 3)
    context = nn.functional.scaled_dot_product_attention(h[:, None], memory, memory)[:, 0]
    return model.cell(x[0] + model.head(context), h)


def alternates(model, x, h):
    return model.other(x[0], model.cell(x[0], h))


@pytest.mark.parametrize("advance", [feeds_back, attends, alternates])
def test_what_the_model_does_between_calls_counts(curve, advance):
    model = Looping(advance, cell=nn.GRUCell(2, 3), other=nn.GRUCell(2, 3), head=nn.Linear(3, 2)).double()
    x, start = torch.randn(6, 1, 2).double().requires_grad_(), torch.randn(1, 3).double()
    flow = bt.gradient_flow(model, x, start, loss=last_h)

    def state_after(steps, h):
        if advance is alternates:
            return model.cell(x[steps - 1], model(x[: steps - 1], h) if steps > 1 else h)
        given = []  # The first input counts as given.
        with model.cell.register_forward_pre_hook(lambda _, args: given.append(args[0].detach())):
            advance(model, x[:1], start)
        first = model.cell(given[0], h)
        return model(x[1:steps], first) if steps > 1 else first

    slopes = [jacobian(lambda h, t=t: state_after(t, h), start)[0, :, 0] for t in range(1, 7)]
    expected = [float(torch.linalg.matrix_norm(slope, 2).log10()) for slope in slopes]
    assert_allclose(curve(flow, "state"), expected, atol=1e-9)
    if advance is not alternates:
        (slope,) = torch.autograd.grad(last_h(model(x, start)), x)
        assert_allclose(curve(flow, "input"), slope[:, 0].norm(dim=-1).log10().flip(0), atol=1e-9)


def test_a_loop_underflows_no_more_than_a_layer_and_its_gates_are_not_blamed(curve):
    cell = nn.GRUCell(1, 2)
    for weight in cell.parameters():
        nn.init.zeros_(weight)
    nn.init.constant_(cell.bias_ih[2:4], 30)  # The update gate keeps everything.
    model = Looping(lambda model, x, h: model.cell(x[0], h * 2**-10), cell=cell)
    flow = bt.gradient_flow(model, torch.zeros(40, 1, 1), torch.zeros(1, 2))
    assert_allclose(curve(flow, "state"), np.arange(40) * np.log10(2**-10), atol=1e-5)
    (advice,) = flow.advice()
    assert "between its calls" in advice and "chrono" not in advice


class Translator(nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.encoder, self.decoder = nn.GRU(2, 4), decoder

    def forward(self, x):
        h = self.encoder(x)[1]
        for _ in range(60):
            h = self.decoder(torch.zeros(1, x.shape[1], 2), h)[1]
        return h[0]


def test_a_decoder_called_sixty_times_is_one_loop_that_loses_the_gradient(curve):
    model, x = Translator(nn.GRU(2, 4)), torch.randn(3, 1, 2, requires_grad=True)
    flow = bt.gradient_flow(model, x)
    assert flow.summary()[["layer", "gradient"]].to_numpy().tolist() == [
        ["encoder.l0", "holds"],
        ["decoder.l0", "vanishes"],
    ]
    (slope,) = torch.autograd.grad(model(x).sum(), x)
    assert_allclose(curve(flow, "input"), slope[:, 0].double().norm(dim=-1).log10().flip(0), atol=1e-3)
    assert "decoder.l0 vanishes across 60 steps" in flow.advice()[0]


def test_a_gradient_lost_in_a_loop_that_has_no_layer_is_not_called_sound():
    (advice,) = bt.gradient_flow(Translator(lambda _, h: (None, h / 2)), torch.randn(3, 1, 2)).advice()
    assert "what reaches it from the loss is only 1e-18" in advice


def test_a_batch_that_shrinks_is_refused():
    model = Looping(lambda model, x, h: model.cell(x[0, : len(h) - 1], h[:-1]), cell=nn.GRUCell(2, 3))
    with pytest.raises(bt.InputError, match="changes its size"):
        bt.gradient_flow(model, torch.randn(3, 5, 2), torch.zeros(5, 3))


@pytest.mark.parametrize("ours", [False, True])
def test_resets_cut_the_gradient_and_the_state_is_measured_on_the_longest_episode(curve, ours):
    options = {"bidirectional": True, "batch_first": True, "dtype": torch.float64}
    layer = bt.nn.Recurrent("lstm", 2, 3, **options) if ours else bt.nn.LSTM(2, 3, **options)
    bt.initialise(layer, "chrono", steps=100)
    x, resets = torch.randn(1, 12, 2).double().requires_grad_(), torch.zeros(1, 12, dtype=torch.bool)
    resets[0, [0, 2, 9]] = True
    arguments = (x, None, None, resets) if ours else (x, None, resets)
    flow = bt.gradient_flow(
        layer, *arguments, loss=lambda result: result[0][:, -1].sum() + result[0][:, 5].sum()
    )
    output = layer(*arguments)[0]
    (slope,) = torch.autograd.grad(output[:, -1].sum() + output[:, 5].sum(), x)
    assert_allclose(
        flow.inputs().query("input == 0")["log10"], slope[0, :, 0].abs().log10().flip(0), atol=1e-9
    )
    alone = bt.gradient_flow(layer, x[:, 2:9])
    for name in "l0", "l0_reverse":
        for measure in "state", "carry":
            assert_allclose(curve(flow, measure, name), curve(alone, measure, name), atol=1e-9)
    assert flow.advice()[0].startswith("Nothing is wrong")


def test_resets_in_a_loop_count_as_a_mask(curve):
    layer, x = bt.nn.GRU(2, 3).double(), torch.randn(6, 1, 2).double()
    x[3, :, 0] = 9
    by_flag = Looping(lambda model, x, h: model.layer(x, h, resets=x[..., 0] == 9)[1], layer=layer)
    by_mask = Looping(lambda model, x, h: model.layer(x, h * (x[..., :1] != 9))[1], layer=layer)
    found, expected = (
        bt.gradient_flow(model, x, torch.ones(1, 1, 3).double()) for model in (by_flag, by_mask)
    )
    assert np.isneginf(curve(found, "state")).tolist() == [False] * 3 + [True] * 3
    assert_same_curves(found, expected)
