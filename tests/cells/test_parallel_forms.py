"""The newer cells against forms that take all steps at once, and Mamba against mambapy."""

import math

import pytest
import torch
from layer_checks import assert_close
from torch import nn
from torch.nn.functional import glu, logsigmoid, normalize, pad, silu

import backthrough as bt

pytestmark = pytest.mark.slow

STEPS = 9
LATER = torch.ones(STEPS, STEPS).triu(1).bool()  # (t, s): whether step s comes after step t


def decays(log_gates):
    """(..., t, s): the sum of (..., T) log gates over the steps from s + 1 to t."""
    sums = log_gates.cumsum(-1)
    return (sums[..., :, None] - sums[..., None, :]).masked_fill(LATER, -math.inf)


def heads(cell, units):
    """(B, T, units) as (B, heads, T, head_size)."""
    return pad(units, (0, cell.key_size - units.shape[-1])).unflatten(-1, (cell.heads, -1)).transpose(1, 2)


def units(cell, values):
    return values.transpose(1, 2).flatten(2)[..., : cell.hidden_size]


def mingru(cell, x):
    z, new = cell.from_x(x).mT.chunk(2, 1)
    return (decays(logsigmoid(-z)).exp() @ (z.sigmoid() * new)[..., None])[..., 0].mT


def lru(cell, x):
    log_lambda = torch.complex(-cell.log_rate.exp(), cell.log_phase.exp())
    lags = (torch.arange(STEPS)[:, None] - torch.arange(STEPS)).clamp(min=0)
    kernel = torch.exp(lags[..., None] * log_lambda) * ~LATER[..., None]
    written = cell.log_gain.exp() * (x.to(kernel) @ torch.complex(*cell.from_x.weight.chunk(2)).T)
    c = torch.complex(*cell.from_s.weight.chunk(2, 1)).conj()
    return glu((torch.einsum("tsh,bsh->bth", kernel, written) @ c.T).real + cell.skip(x))


def slstm(cell, x):
    """Each output is a softmax over the candidates so far. As the gates read the outputs, this is iterated."""
    h = x.new_zeros(len(x), STEPS, cell.hidden_size)
    for _ in range(STEPS):
        i, f, z, o = (cell.from_x(x) + cell.from_h(pad(h, (0, 0, 1, -1)))).mT.chunk(4, 1)
        weights = (decays(logsigmoid(f)) + i[..., None, :]).softmax(-1)
        h = (o.sigmoid() * (weights @ z.tanh()[..., None])[..., 0]).mT
    return h


def mlstm(cell, x):
    (q, k), (v, o) = cell.to_qk(x).chunk(2, -1), cell.to_vo(x).chunk(2, -1)
    i, f = cell.to_if(x).mT.chunk(2, 1)
    scores = heads(cell, q) @ heads(cell, k).mT / math.sqrt(cell.head_size)
    scores = scores * torch.exp(decays(logsigmoid(f)) + i[..., None, :])
    return o.sigmoid() * units(
        cell, scores / scores.sum(-1, keepdim=True).abs().clamp(min=1) @ heads(cell, v)
    )


def deltanet(cell, x):
    """The values that are really written solve a triangular system (Yang et al. 2024, section 3)."""
    q, k = (
        normalize(pad(heads(cell, a), (0, 1), value=1e-3), dim=-1)[..., :-1]
        for a in silu(cell.to_qk(x)).chunk(2, -1)
    )
    beta = cell.to_beta(x).sigmoid().mT[..., None]
    system = torch.eye(STEPS) + (beta * k @ k.mT).tril(-1)
    written = torch.linalg.solve(system, beta * heads(cell, silu(cell.to_v(x))))
    read = (q @ k.mT).tril() @ written
    return units(cell, cell.gain * read / (read.square().mean(-1, keepdim=True) + 1e-5).sqrt())


def mamba(cell, x):
    package = pytest.importorskip("mambapy.mamba")
    config = package.MambaConfig(x.shape[-1], 1, cell.rank, bias=True)
    config.d_inner = cell.hidden_size
    block = package.MambaBlock(config)
    block.out_proj = nn.Identity()
    weights = {
        "in_proj.weight": cell.from_x.weight,
        "in_proj.bias": cell.from_x.bias,
        "conv1d.weight": cell.taps.T[:, None],
        "conv1d.bias": cell.taps_bias,
        "x_proj.weight": cell.select.weight,
        "dt_proj.weight": cell.to_step.weight,
        "dt_proj.bias": cell.to_step.bias,
        "A_log": cell.log_rates,
        "D": cell.skip,
    }
    return torch.func.functional_call(block, weights, x, strict=True)


@pytest.mark.parametrize("form", [mingru, lru, slstm, mlstm, deltanet, mamba])
@pytest.mark.parametrize("hidden", [1, 35])
def test_outputs_and_gradients(form, hidden):
    torch.manual_seed(0)
    layer = bt.nn.Recurrent(form.__name__, 3, hidden, batch_first=True, dtype=torch.float64)
    for weight in layer.parameters():
        weight.detach().add_(0.3 * torch.randn_like(weight))
    x = torch.randn(2, STEPS, 3, dtype=torch.float64, requires_grad=True)
    pull = torch.randn(2, STEPS, hidden, dtype=torch.float64)
    found, expected = (
        [y, *torch.autograd.grad(y, [x, *layer.parameters()], pull)]
        for y in (layer(x)[0], form(layer.cells[0], x))
    )
    assert_close(found, expected, 1e-5 if form is mamba else 1e-9)  # mambapy holds A and D in float32.


@pytest.mark.parametrize("name", ["mingru", "lru", "slstm", "mlstm", "mamba", "deltanet"])
def test_the_kernels_agree_with_the_step(name):
    bt.check_cell(name, 3, 19)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", [slstm, mlstm])
def test_exponential_gates_do_not_overflow(form):
    torch.manual_seed(0)
    layer = bt.nn.Recurrent(form.__name__, 3, 4, batch_first=True)
    for weight in layer.parameters():
        nn.init.normal_(weight)
    x = 100 * torch.randn(8, STEPS, 3)
    output = layer(x)[0]
    assert all(
        each.isfinite().all() for each in [output, *torch.autograd.grad(output.sum(), [*layer.parameters()])]
    )
    assert_close(output, form(layer.cells[0].double(), x.double()), 1e-3)


def test_the_first_weights_are_the_papers():
    torch.manual_seed(0)
    cells = {
        name: bt.nn.Recurrent(name, 3, 400).cells[0].requires_grad_(False)
        for name in ("lru", "mamba", "slstm")
    }
    radii = torch.exp(-cells["lru"].log_rate.exp())
    assert 0.9 <= radii.min() < 0.905 and 0.995 < radii.max() <= 0.999
    assert_close(cells["lru"].log_gain.exp() ** 2, 1 - radii**2)
    steps = nn.functional.softplus(cells["mamba"].to_step.bias).log10()
    assert (
        -3 <= steps.min() < -2.9 and -1.1 < steps.max() <= -1 and steps.mean() == pytest.approx(-2, abs=0.1)
    )
    assert_close(cells["mamba"].log_rates[7].exp(), torch.arange(1.0, 17))
    assert_close(cells["slstm"].from_x.bias[400:800], torch.linspace(3, 6, 400))


@pytest.mark.parametrize("name", ["mlstm", "mamba", "deltanet"])
def test_a_matrix_memory_grows_only_with_the_units(name):
    for hidden in 17, 251, 1000:
        assert sum(bt.nn.Recurrent(name, 1, hidden).cells[0].state_sizes) <= 21 * hidden
