"""Integers, choices, writes, small matrices, complex numbers and distributions in a step, against PyTorch."""

from functools import partial

import pytest
import torch
from interpreted import compiled, interpreted, through_the_state, with_gradients
from torch import distributions, linalg
from torch.nn import functional

B = 5
ROWS, ORDER = torch.arange(B), torch.tensor([2, 0, -1])
TABLE, CUBE = torch.arange(12.0).view(4, 3).sin(), torch.arange(48.0).view(4, 4, 3).cos()
TURN = torch.complex(TABLE, TABLE.flip(0))


def arguments():
    """These are a vector, a matrix and an index for each sequence."""
    torch.manual_seed(0)
    return torch.randn(B, 4), torch.randn(B, 4, 4), torch.randint(4, (B,))


def written(x, *writes):
    x = x.clone()
    for index, value in writes:
        x[index] = value
    return x


def nested_writes(x, m, i):
    m = m.clone()
    row, corner = m[:, 1], m[:, :2, :2]
    row[:, 2:] *= x[:, :2]
    m[:, :, 0] += x
    m.view(B, 16)[:, 5].zero_()
    return m, row, corner


def masked_writes(x, m, i):
    x, m, low = x.clone(), m.clone(), x < 0.3
    x[x > 1] -= 1
    x[~low] = x[~low].log() * m[:, 0][~low]
    m[low] = 2 * m[low]
    m[i > 1] = 0.5
    return x, m


def writes_into_new_tensors(x, m, i):
    row, square = torch.zeros_like(x), torch.ones(B, 4, 4)
    row[:, 1:] = x[:, :3]
    square[:, 0] *= x
    square[:, 1:, 2] = row[:, 1:]
    return row, square, square.detach()


def positive(m):
    return m @ m.mT + torch.eye(4, dtype=m.dtype)


def complex_of(x, m):
    return torch.complex(x, m[:, 0])


CHOICES = {
    "argmax": lambda x, m, i: (
        x.argmax(1),
        m.argmin(1, keepdim=True),
        x.round().argmax(-1),
        (x > 0).int().argmax(1),
    ),
    "max": lambda x, m, i: (m.max(1), m.round().min(-1, keepdim=True), m.flatten(1).max(1).indices // 4),
    "topk": lambda x, m, i: (x.topk(2), m.topk(3, 1, largest=False)),
    "gather": lambda x, m, i: (
        x.gather(1, i[:, None]),
        m.gather(1, m.argmax(2)[:, :2, None].expand(-1, -1, 3)),
    ),
    "scatter": lambda x, m, i: (
        x.scatter(1, i[:, None], 2.0),
        x.scatter(1, x.topk(2).indices, m[:, 0, :2]),
        x.scatter_add(1, m.argmax(1), m[:, 1]),
    ),
    "one_hot": lambda x, m, i: functional.one_hot(i, 4) * x,
    "embedding": lambda x, m, i: (
        functional.embedding(i, TABLE, 1),
        functional.embedding(m.argmax(1), TABLE),
    ),
    "table": lambda x, m, i: (
        TABLE[i],
        TABLE[i - 4, 1],
        CUBE[i, 3 - i],
        TABLE.T[:, i].T,
        TABLE.index_select(0, i),
    ),
    "rows": lambda x, m, i: (
        x[ROWS, i],
        m[ROWS, i],
        m[ROWS, :, i],
        m[ROWS, i, -i],
        x[ROWS[:, None], m.argmax(1)],
    ),
    "columns": lambda x, m, i: (x[:, ORDER], m[:, ORDER, ORDER], m[:, :, [1, 1]]),
    "counts": lambda x, m, i: (
        (x > 0).sum(1) * i - 3,
        (x * 9).long().cumsum(1),
        i.clamp(1, 2).maximum(3 - i),
        1 / (i * -1),
    ),
    "division": lambda x, m, i: (
        (x * 50).long() % 7,
        (x * 50).long() // -3,
        (x * 50).long().fmod(i[:, None] + 1),
    ),
}
WRITES = {
    "new tensors": writes_into_new_tensors,
    "part": lambda x, m, i: written(
        m, ((slice(None), 0), x), ((..., slice(1, None, 2)), 3), ((..., -1, -1), x[:, 0])
    ),
    "index": lambda x, m, i: (written(x, ((ROWS, i), 1.5)), written(m, ((ROWS, slice(None), i), x))),
    "zeros": lambda x, m, i: written(torch.zeros(B, 3), ((slice(None), slice(1, 3)), x[:, :2])),
    "nested": nested_writes,
    "masked": masked_writes,
    "triangles": lambda x, m, i: (m.tril(), m.triu(1), x.diag_embed()),
}
MATRICES = {
    "inv": lambda x, m, i: m.inverse(),
    "solve": lambda x, m, i: (
        linalg.solve(m, x),
        linalg.solve(m, m[:, :2].sin(), left=False),
        linalg.solve(m, TABLE),
    ),
    "det": lambda x, m, i: (m.det(), m.slogdet(), positive(m).logdet()),
    "cholesky": lambda x, m, i: (
        linalg.cholesky(positive(m)),
        linalg.cholesky(positive(m) + m.tril(-1), upper=True),
    ),
    "triangular": lambda x, m, i: (
        linalg.solve_triangular(positive(m), m, upper=True),
        linalg.solve_triangular(m, x[:, None], upper=False, left=False, unitriangular=True),
        torch.cholesky_solve(x[..., None], linalg.cholesky(positive(m))),
    ),
}
COMPLEX = {
    "arithmetic": lambda x, m, i: (
        (complex_of(x, m) * TURN[:, 0] + x - 2j) / (complex_of(m[:, 1], m).conj() + 3)
    ),
    "products": lambda x, m, i: (
        (complex_of(x, m) @ TURN).real,
        functional.linear(complex_of(x, m), TURN.mH, TURN[0]),
    ),
    "polar": lambda x, m, i: (
        complex_of(x, m).abs(),
        complex_of(x, m).angle(),
        (1j * x).exp(),
        torch.polar(x.exp(), m[:, 0]),
    ),
    "moves": lambda x, m, i: (
        torch.cat([torch.view_as_complex(m.view(B, 8, 2)).roll(1, 1), x.cfloat()], 1).sum(1).conj().imag
    ),
}
SMALL = {
    "remainder": lambda x, m, i: (x * 99 % 0.1, x.round() % -0.1, (x * 9).fmod(2), torch.atan2(x, m[:, 0])),
    "products": lambda x, m, i: (
        x.relu().prod(1),
        m[:, :3].prod(1),
        m.relu().cumprod(2),
        (i[:, None] + (x > 0)).prod(1),
    ),
    "gamma": lambda x, m, i: ((3 * x).exp().lgamma(), (3 * x).exp().digamma(), x.relu().xlogy(m[:, 0].abs())),
    "layers": lambda x, m, i: (
        functional.prelu(m, TABLE[:, 0]),
        functional.batch_norm(m, TABLE[:, 0], TABLE[:, 1].exp(), TABLE[:, 2], TABLE[:, 1]),
    ),
    "convolutions": lambda x, m, i: (
        functional.conv1d(m, CUBE, TABLE[:, 0], padding=2, dilation=2),
        functional.conv1d(m, CUBE[:, :2], stride=2, padding=1, groups=2),
        functional.conv2d(m[:, None], CUBE[:, None, :3], padding="same"),
    ),
    "losses": lambda x, m, i: [
        loss(x, target, reduction="none")
        for loss, target in (
            (functional.cross_entropy, i),
            (partial(functional.nll_loss, weight=TABLE[:, 0], ignore_index=1), i),
            (functional.mse_loss, m[:, 0]),
            (functional.huber_loss, m[:, 0]),
            (functional.smooth_l1_loss, m[:, 0]),
            (functional.binary_cross_entropy_with_logits, m[:, 0].sigmoid()),
            (lambda x, y, **how: functional.binary_cross_entropy(x.sigmoid(), y, **how), m[:, 0].sigmoid()),
        )
    ],
}


def drawn(distribution):
    value = distribution.rsample() if distribution.has_rsample else distribution.sample()
    return value, distribution.log_prob(value), distribution.entropy()


DISTRIBUTIONS = {
    "normal": lambda x, m, i: (
        drawn(distributions.Normal(x, m[:, 0].exp())),
        distributions.Normal(x, 2).sample(),
    ),
    "bernoulli": lambda x, m, i: (
        drawn(distributions.Bernoulli(logits=x)),
        drawn(distributions.Bernoulli(x.sigmoid())),
    ),
    "categorical": lambda x, m, i: (
        drawn(distributions.Categorical(logits=m)),
        drawn(distributions.OneHotCategorical(x.exp())),
    ),
    "multivariate": lambda x, m, i: drawn(
        distributions.MultivariateNormal(x, scale_tril=linalg.cholesky(positive(m)))
    ),
    "densities": lambda x, m, i: (
        distributions.Gamma(x.exp(), m[:, 0].exp()).log_prob(m[:, 1].exp()),
        distributions.StudentT(x.exp(), m[:, 0], m[:, 1].exp()).log_prob(m[:, 2]),
    ),
    "divergences": lambda x, m, i: [
        distributions.kl_divergence(make(x), make(m[:, 0]))
        for make in (
            lambda v: distributions.Normal(v, v.exp()),
            lambda v: distributions.Categorical(logits=v),
            lambda v: distributions.Bernoulli(logits=v),
            lambda v: distributions.Gamma(v.exp(), v.sigmoid()),
        )
    ],
}
KINDS = {
    "choices": CHOICES,
    "writes": WRITES,
    "matrices": MATRICES,
    "complex": COMPLEX,
    "small": SMALL,
    "distributions": DISTRIBUTIONS,
}
EACH = {
    f"{kind} {name}": function for kind, functions in KINDS.items() for name, function in functions.items()
}


def assert_compiles_to_itself(function):
    expected = with_gradients(function, *arguments())
    with compiled():
        found = with_gradients(partial(through_the_state, function), *arguments())
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", EACH)
def test_a_formula_gives_pytorchs_values_gradients_and_draws(name):
    with interpreted():
        assert_compiles_to_itself(EACH[name])


@pytest.mark.float64_kernels
@pytest.mark.parametrize("name", ["inv", "det", "cholesky", "triangular"])
def test_matrices_have_pytorchs_second_derivatives_in_float64(name):
    x, m, i = arguments()
    expected = with_gradients(MATRICES[name], x.double(), m.double(), i, twice=True)
    with interpreted(), compiled():
        found = with_gradients(
            partial(through_the_state, MATRICES[name]), x.double(), m.double(), i, twice=True
        )
    torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernels_of_the_formulas_do_too(kind):
    assert_compiles_to_itself(lambda *given: [function(*given) for function in KINDS[kind].values()])


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_small_sparse_weight_compiles(layout):
    weight = CUBE[..., 0].relu().to_sparse(layout=layout)
    assert_compiles_to_itself(
        lambda x, m, i: (torch.sparse.mm(weight, x.T).T, (weight @ x.T).T, functional.linear(x, weight))
    )


def test_remainders_are_exact_and_the_gamma_function_is_close():
    x = torch.cat([torch.arange(-2000, 2000) / 10, torch.randn(1000) * 30])
    whole, size = torch.randint(1 - 2**24, 2**24, x.shape), torch.logspace(-20, 20, len(x))

    def function(x, whole, size):
        exact = x % 0.1, x.fmod(-torch.pi), x % -1, whole // 3, whole % -1021, whole // (whole % 4001 + 1)
        return *exact, size.lgamma(), size.digamma(), (x.abs() / 20 + 0.01).lgamma()

    with compiled():
        found = through_the_state(function, x, whole, size)
    torch.testing.assert_close(found[:6], list(function(x, whole, size)[:6]), rtol=0, atol=0)
    expected = function(x.double(), whole, size.double())[6:]
    torch.testing.assert_close(found[6:], list(expected), rtol=2e-6, atol=2e-6, check_dtype=False)
