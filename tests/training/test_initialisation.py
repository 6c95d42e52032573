import copy
import math

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import backthrough as bt
from backthrough.training.initialisation import initialise


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def is_orthogonal(matrix):
    return torch.allclose(matrix @ matrix.T, torch.eye(len(matrix)), atol=1e-5)


def changed(module, before):
    return {name for name, weight in module.state_dict().items() if not torch.equal(weight, before[name])}


class Joined(bt.Cell):
    """One matrix for input and state, the gate last, and a layer norm before a separate bias."""

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.both, self.norm = (
            nn.Linear(input_size + hidden_size, 2 * hidden_size),
            nn.LayerNorm(2 * hidden_size),
        )

    def forward(self, x, h):
        new, gate = self.norm(self.both(torch.cat([x, h], -1))).chunk(2, -1)
        write = self.gate("write", gate.sigmoid())
        return h + write * (self.candidate(new.tanh()) - h)


def test_orthogonal_redraws_each_gates_recurrent_matrix_and_nothing_else():
    layer = nn.LSTM(5, 5, 2, bidirectional=True)
    before = copy.deepcopy(layer.state_dict())
    initialise(nn.Sequential(layer), "orthogonal")
    recurrent = {name for name in before if name.startswith("weight_hh")}
    assert changed(layer, before) == recurrent
    assert all(is_orthogonal(block) for name in recurrent for block in getattr(layer, name).chunk(4))


def test_orthogonal_finds_the_recurrent_part_of_a_joined_matrix():
    layer = bt.nn.Recurrent(Joined, 3, 5)
    weight = layer.cells[0].both.weight
    inputs = weight[:, :3].clone()
    initialise(layer, "orthogonal")
    assert torch.equal(weight[:, :3], inputs) and all(map(is_orthogonal, weight[:, 3:].chunk(2)))


def test_forget_bias_sets_that_gate_alone():
    layer = nn.LSTM(3, 5)
    expected = (layer.bias_ih_l0 + layer.bias_hh_l0).detach()
    expected[5:10] = 1
    initialise(layer, "forget-bias")
    assert_close(layer.bias_ih_l0 + layer.bias_hh_l0, expected)


def test_chrono_closes_the_input_gate_as_far_as_it_opens_the_forget_gate():
    layer = nn.LSTM(3, 200)
    initialise(layer, "chrono", steps=500)
    i, f, _, _ = (layer.bias_ih_l0 + layer.bias_hh_l0).detach().chunk(4)
    assert_close(i, -f)
    assert f.min() >= 0 and f.max() <= math.log(499) and f.exp().mean() == pytest.approx(250, rel=0.15)


@pytest.mark.parametrize("cell", ["lstm", "peephole", "gru", "gru-cho", Joined])
def test_every_gated_cell_starts_with_the_memory_asked_for(cell):
    def time_scales(scheme):
        layer = bt.nn.Recurrent(cell, 3, 16).double()
        initialise(layer, scheme, steps=200)
        return bt.gradient_flow(layer, torch.zeros(1, 1, 3).double()).time_scales()["steps"]

    assert list(time_scales("forget-bias")) == pytest.approx([1 / math.log(1 + 1 / math.e)] * 16)
    spread = time_scales("chrono")
    assert 1 < spread.min() < 60 and 140 < spread.max() < 200


def test_a_cell_without_gates_is_made_orthogonal_instead():
    layer = nn.RNN(3, 5, nonlinearity="relu")
    initialise(layer, "chrono", steps=100)
    assert is_orthogonal(layer.weight_hh_l0)


@pytest.mark.parametrize(
    ("scheme", "message"), [("xavier", "no scheme"), ("chrono", "needs `steps`"), ("forget-bias", "no bias")]
)
def test_what_cannot_be_done_is_refused(scheme, message):
    with pytest.raises(bt.InputError, match=message):
        initialise(nn.GRU(3, 5, bias=False), scheme)


def test_a_computed_weight_is_refused_and_not_skipped():
    layer = nn.utils.parametrizations.weight_norm(nn.GRU(3, 5), "weight_hh_l0")
    with pytest.raises(bt.InputError, match="computed from others"):
        initialise(layer, "orthogonal")


class Leaky(bt.Cell):
    """Has neither a gate nor a recurrent matrix."""

    def __init__(self, input_size, hidden_size):
        super().__init__(input_size, hidden_size)
        self.from_x = nn.Linear(input_size, hidden_size)

    def forward(self, x, h):
        return 0.5 * h + self.from_x(x)


class Unmarked(Joined):
    def gate(self, name, value):
        return value


@pytest.mark.parametrize(
    ("cell", "scheme", "message", "changes"),
    [
        (Leaky, "chrono", "no gate marked.*It is unchanged", False),
        (Leaky, "orthogonal", "no recurrent matrix.*It is unchanged", False),
        (Unmarked, "forget-bias", "no gate marked.*orthogonal instead", True),
    ],
)
def test_a_scheme_that_does_not_apply_says_so(cell, scheme, message, changes):
    layer = bt.nn.Recurrent(cell, 3, 5)
    before = copy.deepcopy(layer.state_dict())
    with pytest.warns(UserWarning, match=message):
        initialise(layer, scheme, steps=50)
    assert bool(changed(layer, before)) == changes


def test_a_refusal_leaves_every_layer_as_it_was():
    model = nn.ModuleDict({"first": nn.GRU(3, 5), "second": nn.GRU(3, 5, bias=False)})
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(bt.InputError, match="second cannot be initialised"):
        initialise(model, "chrono", steps=50)
    assert not changed(model, before)


def test_pytorchs_cells_are_served():
    cell = nn.LSTMCell(3, 5)
    initialise(cell, "forget-bias")
    assert_close((cell.bias_ih + cell.bias_hh)[5:10], torch.ones(5))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cell", ["mingru", "lru", "slstm", "mlstm", "mamba", "deltanet"])
def test_the_schemes_set_the_memory_of_the_newer_cells(cell):
    def kept(scheme, steps):
        """The least and the most that a step at rest keeps of the memory."""
        layer = bt.nn.Recurrent(cell, 3, 64).double()
        initialise(layer, scheme, steps=steps)
        marks = {name: value.flatten() for name, value in layer.trace(torch.zeros(1, 1, 3).double()).items()}
        factors = {
            "mingru": lambda: 1 - marks["z"],
            "lru": lambda: marks["r"],
            "mamba": lambda: torch.sigmoid(-layer.cells[0].to_step.bias),
            "deltanet": lambda: 1 - marks["beta"],
        }.get(cell, lambda: marks["f"])()
        return [float(end) for end in factors.detach().aminmax()]

    assert kept("forget-bias", None) == pytest.approx([1 / (1 + 1 / math.e)] * 2)
    least, most = kept("chrono", 10_000)
    assert least > 0.9 and 0.999 < most < 1 - 0.99e-4


@pytest.mark.parametrize("cell", ["mingru", "lru", "mlstm", "mamba", "deltanet"])
def test_orthogonal_spares_matrices_that_are_not_recurrent(cell):
    layer = bt.nn.Recurrent(cell, 3, 8)
    before = copy.deepcopy(layer.state_dict())
    with pytest.warns(UserWarning, match="no recurrent matrix"):
        initialise(layer, "orthogonal")
    assert not changed(layer, before)
