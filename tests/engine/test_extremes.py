"""Every operator at infinities, NaN, zeros and masks, against PyTorch in float32.

Values must agree everywhere, and slopes wherever PyTorch's are finite and could reach a finite loss.
"""

from functools import partial
from math import inf, nan

import pytest
import torch
from layer_checks import launches
from torch.nn import functional

import backthrough as bt

EXTREMES = [nan, inf, -inf, 0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 200.0, -200.0]
HUGE = [1e30, -1e30]  # Along a row these would test only the order and precision of a sum.


def named(space, names):
    return {name: getattr(space, name) for name in names.split()}


OF_ONE = {
    **named(
        torch, "sigmoid tanh exp expm1 exp2 log log1p log2 log10 sqrt rsqrt reciprocal erf neg abs square"
    ),
    **named(
        torch, "sign sgn round floor ceil trunc atan sinh cosh nan_to_num isnan isinf isfinite logical_not"
    ),
    **named(functional, "relu relu6 leaky_relu elu selu gelu silu mish softplus softsign logsigmoid"),
    **named(functional, "hardtanh hardsigmoid hardswish"),
    **{f"x ** {p}": partial(torch.pow, exponent=p) for p in (0, 1, 3, 9, -1, -2, -3, 0.5, 1.5, -1.5, inf)},
    **{f"{base} ** x": partial(torch.pow, base) for base in (0, 1, 2, 0.5, -1, -2, inf)},
    **{
        name: lambda x, f=f: f(x.masked_fill(x.abs() == 1e30, 1e6))
        for name, f in named(torch, "sin cos tan").items()
    },
    "x ** -0.5": lambda x: x.masked_fill(x == -inf, -1) ** -0.5,  # At −∞, PyTorch gives a slope to a NaN.
    "gelu by tanh": partial(functional.gelu, approximate="tanh"),
    "sharp softplus": partial(functional.softplus, beta=2, threshold=5),
    "clamp above NaN": partial(torch.clamp, min=nan),
    "clamp below NaN": partial(torch.clamp, max=nan),
    "clamp crossed": partial(torch.clamp, min=1, max=-1),
    "clamp closed": partial(torch.clamp, min=1, max=1),
    "clamp open": partial(torch.clamp, min=-inf, max=inf),
    "as a mask": torch.Tensor.bool,
    "1 / abs": lambda x: 1 / x.abs(),
}
OF_TWO = {
    **named(torch, "add sub rsub mul div pow maximum minimum logaddexp clamp_min clamp_max"),
    **named(torch, "lt le gt ge eq ne logical_and logical_or logical_xor"),
    **{f"lerp by {w}": partial(torch.lerp, weight=w) for w in (0, 0.25, 0.75, 1)},
    "add nothing": partial(torch.add, alpha=0),
    "masked_fill": lambda a, b: a.masked_fill(b > 0, -inf),
    "masks": lambda a, b: ((a > 0) & (b > 0)) ^ ~((a < 0) | (b < 0)),
    "sum of masks": lambda a, b: (a > 0) + (b > 0),
    "mask and number": lambda a, b: ((a > 0) * True + False) * b,
    "compared masks": lambda a, b: ((a > 0) > (b > 0)) | ((a > 0) == 2),
    "padded mask": lambda a, b: a * functional.pad(b > 0, (1, -1), value=2),
    "mask joined to numbers": lambda a, b: torch.cat([a > 0, b], -1)[:, 1:2],
    "copied mask": lambda a, b: a.clone().copy_(b > 0),
}
OF_THREE = {
    **named(torch, "clamp addcmul addcdiv"),
    "lerp": lambda a, b, c: torch.lerp(a, b, c),
    "where": lambda a, b, c: torch.where(a > 0, b, c),
}


def along_a_row(function, **options):
    return lambda *columns: function(torch.cat(columns, -1), **options).reshape(len(columns[0]), -1)[:, -1:]


OF_A_ROW = {
    name: along_a_row(function, dim=-1)
    for name, function in {
        **named(torch, "sum mean amax amin var std any all cumsum logsumexp softmax log_softmax"),
        "max": lambda x, dim: x.max(dim).values,
        "min": lambda x, dim: x.min(dim).values,
        **{f"norm {order}": partial(torch.linalg.vector_norm, ord=order) for order in (1, 2, 3, inf)},
        "normalize": functional.normalize,
        "glu": lambda x, dim: functional.glu(x[:, 1:], dim),
        "layer_norm": lambda x, dim: functional.layer_norm(x, (3,)),
        "rms_norm": lambda x, dim: functional.rms_norm(x, (3,)),
        "group_norm": lambda x, dim: functional.group_norm(x, 1),
    }.items()
}


def values_and_slopes(functions, points, gradient):
    """Give each function's value and then its slopes, at each point. As a state, the points reach the kernels."""
    state = points[:, None].repeat(1, len(functions), 1).requires_grad_()

    def step(state, _):
        values = [f(*row.split(1, -1)).float() for f, row in zip(functions, state.unbind(1), strict=True)]
        return state, torch.cat(values, -1)

    (values,) = bt.scan(step, state, 1)[1]
    (slopes,) = torch.autograd.grad(values, state, torch.full_like(values, gradient))
    return torch.cat([values.detach()[..., None], slopes], -1)


@pytest.mark.parametrize(
    ("functions", "axes"),
    [
        (OF_ONE, [EXTREMES + HUGE]),
        (OF_TWO, [EXTREMES + HUGE] * 2),
        (OF_THREE, [EXTREMES] * 3),
        (OF_A_ROW, [EXTREMES] * 3),
    ],
    ids=["one", "two", "three", "row"],
)
@pytest.mark.parametrize(
    "gradient", [1.0, 0.0]
)  # A place that is masked later gets zero, which must not turn to NaN.
def test_values_and_slopes_are_pytorchs(functions, axes, gradient):
    points = torch.cartesian_prod(*map(torch.tensor, axes)).reshape(-1, len(axes))
    with launches() as calls:
        found = values_and_slopes(functions.values(), points, gradient)
    assert calls.call_count == 2
    with bt.reference():
        right = values_and_slopes(functions.values(), points, gradient)
    same = torch.isclose(found, right, rtol=1e-4, atol=1e-5, equal_nan=True)
    counts = right[..., 1:].isfinite().all(-1) & ~(right[..., 0].isnan() & (gradient != 0))
    wrong, names = ~same[..., 0] | (counts & ~same[..., 1:].all(-1)), list(functions)
    faults = {names[k]: (points[at], found[at, k], right[at, k]) for at, k in wrong.nonzero().tolist()}
    assert not faults, "\n".join(map(str, faults.items()))


def test_a_constant_that_would_be_flushed_to_zero_keeps_its_value():
    with pytest.warns(UserWarning, match="for zero"):
        last, _ = bt.scan(lambda h, x: ((h * x + 1e-40).log(), None), torch.ones(2), torch.zeros(3, 2))
    torch.testing.assert_close(last, torch.full((2,), -92.1034))


@pytest.mark.parametrize(
    ("step", "used"),
    [
        (lambda h, z: ((z, h[1]), z.sqrt()), lambda last, ys: last[0]),
        (lambda h, z: ((z, h[1]), (z - nan).square()), lambda last, ys: last[0]),
        (lambda h, z: ((z, z.log()), z), lambda last, ys: ys),
        (lambda h, z: (((z + 2.9).sqrt(), h[1]), z), lambda last, ys: ys),
        (lambda h, z: ((z, (z * z).sqrt()), z), lambda last, ys: ys + last[1]),
    ],
    ids=["an output", "a missing target", "a state", "the last state", "a state before its last step"],
)
def test_what_the_loss_does_not_use_cannot_spoil_its_gradient(step, used):
    weight, xs = torch.full((2,), 0.5, requires_grad=True), torch.tensor([[0.0, 0], [2, 2], [-5, -5]])

    def gradient():
        results = bt.scan(lambda h, x: step(h, weight * h[0] + x), (torch.zeros(2),) * 2, xs)
        return torch.autograd.grad(used(*results).sum(), weight)

    with launches() as calls:
        found = gradient()
    assert calls.call_count == 2
    with bt.reference():
        torch.testing.assert_close(found, gradient())
