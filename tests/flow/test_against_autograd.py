import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from torch.autograd.functional import jacobian
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import backthrough as bt
from backthrough.cells import CELLS
from backthrough.flow import jacobians


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def spectral(matrix):
    return float(torch.linalg.matrix_norm(matrix, 2).log10())


def states_by_step(cell, x, *states):
    history = []
    for frame in x:
        states = cell(frame[None], *states)
        states = (states,) if isinstance(states, torch.Tensor) else states
        history.append(torch.cat(states, -1)[0])
    return torch.stack(history)


@pytest.mark.parametrize("name", CELLS)
def test_every_block_equals_autograds_jacobian(curve, name):
    layer = bt.nn.Recurrent(name, 2, 4).double()
    cell = layer.cells[0]
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.8)
    widths = cell.state_sizes
    x, start = randn(6, 3, 2), randn(1, 3, sum(widths))
    flow = bt.gradient_flow(layer, x, start.split(widths, -1))
    full = [
        jacobian(lambda s, b=b: states_by_step(cell, x[:, b], *s[None].split(widths, -1)), start[0, b])
        for b in range(3)
    ]
    parts = {state: slice(sum(widths[:i]), sum(widths[: i + 1])) for i, state in enumerate(cell.states)}
    blocks = {f"{a}/{b}0": (parts[a], parts[b]) for a in parts for b in parts}
    for measure, index in {"state": (slice(None),), **blocks}.items():
        norms = [[spectral(matrix[index]) for matrix in steps] for steps in full]
        if np.isneginf(norms).any():  # Some of these cells never read their own output.
            assert np.isneginf(curve(flow, measure, column="q25")[np.isneginf(norms).all(0)]).all()
            continue
        for column, share in (("q25", 0.25), ("log10", 0.5), ("q75", 0.75)):
            assert_allclose(curve(flow, measure, column=column), np.quantile(norms, share, axis=0), atol=1e-9)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("kind", "options"),
    [(nn.LSTM, {"proj_size": 3}), (nn.GRU, {"bias": False}), (nn.RNN, {"nonlinearity": "relu"})],
)
def test_stacked_bidirectional_packed_layers_match_torch(curve, kind, options):
    layer = kind(2, 6, 2, bidirectional=True, batch_first=True, dropout=0.5, **options).double()
    x, lengths = randn(3, 7, 2).requires_grad_(), [4, 7, 6]

    def loss(result):
        output, final = result
        return pad_packed_sequence(output)[0][1::2].square().sum() + final[-1].sin().sum()

    def packed():
        return pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)

    flow = bt.gradient_flow(layer, packed(), loss=loss)
    assert list(flow.summary()["layer"]) == ["l0", "l0_reverse", "l1", "l1_reverse"]
    (slope,) = torch.autograd.grad(loss(layer.eval()(packed())), x)
    expected = [
        np.median([float(slope[b, n - 1 - lag, i].abs().log10()) for b, n in enumerate(lengths) if n > lag])
        for i in range(2)
        for lag in range(7)
    ]
    assert_allclose(flow.inputs()["log10"], expected, atol=1e-9)


def test_a_reverse_pass_is_a_forward_pass_over_the_flipped_sequence():
    both, one = nn.GRU(2, 4, bidirectional=True).double(), nn.GRU(2, 4).double()
    one.load_state_dict({k.removesuffix("_reverse"): w for k, w in both.state_dict().items() if "rev" in k})
    x = randn(6, 3, 2)
    reverse = bt.gradient_flow(both, x).to_frame().query("layer == 'l0_reverse'")
    assert_allclose(reverse["log10"], bt.gradient_flow(one, x.flip(0)).to_frame()["log10"], atol=1e-9)


def test_padding_changes_nothing():
    layer = bt.nn.Recurrent("peephole", 2, 4, 2, bidirectional=True).double()
    x = randn(5, 1, 2)
    padded = torch.full((8, 2, 2), torch.nan, dtype=torch.float64)
    padded[:5, 1:] = x
    with_padding = bt.gradient_flow(layer, padded, None, torch.tensor([0, 5]))
    assert_allclose(
        with_padding.to_frame()["log10"], bt.gradient_flow(layer, x).to_frame()["log10"], atol=1e-9
    )


def test_the_loss_measure_is_the_gradient_at_both_states(curve):
    layer, x = bt.nn.Recurrent("lstm", 2, 4).double(), randn(6, 1, 2)
    flow = bt.gradient_flow(layer, x, loss=lambda result: result[0][-1].square().sum())
    history = states_by_step(layer.cells[0], x[:, 0], *torch.zeros(2, 1, 4).double()).detach()
    for lag in range(1, 6):
        state = history[5 - lag].clone().requires_grad_()
        last = states_by_step(layer.cells[0], x[6 - lag :, 0], *state[None].split(4, -1))[-1, :4]
        (slope,) = torch.autograd.grad(last.square().sum(), state)
        assert curve(flow, "loss")[lag] == pytest.approx(float(slope.norm().log10()))


class EncoderDecoder(nn.Module):
    """Reaches its encoder through both the input and the initial state of a second call."""

    def __init__(self):
        super().__init__()
        self.encoder, self.bridge, self.decoder = nn.GRU(2, 4), nn.Linear(4, 3), nn.GRU(3, 4)
        self.head = nn.Linear(4, 3)

    def forward(self, x, finish):
        memory, state = self.encoder(x)
        _, state = self.decoder(self.bridge(memory.relu_()), state)
        return finish(self.head(self.decoder(self.bridge(memory[:2]), state)[0][-1]))


@pytest.mark.parametrize(
    ("finish", "objective"),
    [
        (nn.Identity(), torch.sum),
        (lambda scores: scores.square().mean(), torch.sum),
        (nn.Softmax(-1), torch.max),
        (nn.LayerNorm(3, elementwise_affine=False), torch.max),
    ],
)
def test_the_gradient_passes_through_a_whole_model(curve, finish, objective):
    model, x = EncoderDecoder().double(), randn(6, 1, 2).requires_grad_()
    flow = bt.gradient_flow(model, x, finish)
    assert list(flow.summary()["layer"]) == ["encoder.l0", "decoder.l0", "decoder#2.l0"]
    (slope,) = torch.autograd.grad(objective(model(x, finish)), x)
    assert_allclose(curve(flow, "input"), slope[:, 0].norm(dim=-1).log10().flip(0), atol=1e-9)


@pytest.mark.parametrize("outputs", [2, 9])
def test_the_output_measure_reads_the_head_at_every_step(curve, outputs):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.head = nn.LSTM(2, 4), nn.Linear(4, outputs)

        def read_state(self, h):
            return self.head(h).tanh()

        def forward(self, x):
            return self.read_state(self.layer(x)[0][-1])

    model, x, rest = Model().double(), randn(5, 2), torch.zeros(1, 4).double()
    slopes = jacobian(lambda h: model.read_state(model.layer(x, (h, rest))[0]), rest)[:, :, 0]
    assert_allclose(curve(bt.gradient_flow(model, x), "output/h0"), [spectral(m) for m in slopes], atol=1e-9)


def test_the_estimate_is_a_close_lower_bound(curve, monkeypatch):
    layer, x = nn.LSTM(2, 24), torch.randn(30, 3, 2)
    exact = bt.gradient_flow(layer, x)
    monkeypatch.setattr(jacobians, "EXACT_WIDTH", 8)
    with pytest.warns(UserWarning, match="estimates"):
        estimate = bt.gradient_flow(layer, x)
    for measure in ("state", "h/h0", "c/c0", "h/c0", "c/h0"):
        shortfall = curve(exact, measure) - curve(estimate, measure)
        assert shortfall.min() > -1e-9 and shortfall.max() < 0.2 and shortfall[-1] < 1e-3


class Unmarked(bt.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.from_x, self.from_h = nn.Linear(input_size, hidden_size), nn.Linear(hidden_size, hidden_size)

    def forward(self, x, h):
        return 0.9 * h + 0.1 * torch.tanh(self.from_x(x) + self.from_h(h))


class Mixing(Unmarked):
    def forward(self, x, h):
        return self.from_h(h) + self.candidate(torch.tanh(self.from_x(x) + h))


def test_an_unmarked_cell_goes_without_carry_and_gates():
    flow = bt.gradient_flow(bt.nn.Recurrent(Unmarked, 2, 4).double(), randn(5, 2, 2))
    assert set(flow.to_frame()["measure"]) == {"state", "h/h0", "loss", "input"}
    assert flow.gates().empty and flow.time_scales().empty


def test_carry_follows_a_direct_path_that_mixes_units(curve):
    layer = bt.nn.Recurrent(Mixing, 2, 4).double()
    weight = layer.cells[0].from_h.weight.detach()
    expected = [spectral(weight.matrix_power(t)) for t in range(1, 6)]
    assert_allclose(curve(bt.gradient_flow(layer, randn(5, 2, 2)), "carry"), expected, atol=1e-9)
