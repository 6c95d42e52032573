"""Kernels that have passed their trial must also be right for data that its few steps did not hold."""

import operator

import pytest
import torch
from layer_checks import launches
from torch.func import vmap

import backthrough as bt

pytestmark = pytest.mark.filterwarnings("error:Running on the reference loop")

XS, FIRST = torch.arange(84.0).view(7, 3, 4).sin(), torch.zeros(3, 4)


def assert_as_plain(call, **tolerances):
    with launches() as calls:
        found = call()
    with bt.reference():
        torch.testing.assert_close(found, call(), **tolerances)
    assert calls.call_count


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_value_equals_the_number_that_it_was_rounded_from(dtype):
    numbers = -9999, 0.1, 0.3
    orders = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge

    def step(h, x):
        filled = h.masked_fill(x < -2, -9999)
        return x, torch.stack([order(v, n) for order in orders for n in numbers for v in (h, filled)], 1)

    xs = XS.clone()
    xs[5, 0, :3] = xs[6, 1, :3] = torch.tensor(numbers)
    assert_as_plain(lambda: bt.scan(step, FIRST.to(dtype), xs.to(dtype)))


def test_equality_with_a_tensor_that_would_be_rounded_is_left_to_pytorch():
    missing, xs = torch.tensor(-999.0), XS.index_fill(0, torch.tensor(6), -999).bfloat16()
    with pytest.warns(UserWarning, match="for equality"):
        last, _ = bt.scan(lambda h, x: (torch.where(x + 0 * h == missing, h, x), None), xs[0], xs)
    assert torch.equal(last, xs[5])


def test_an_empty_sequence_keeps_a_large_integer():
    def count(first):
        return bt.scan(lambda n, _: (n + 1, None), torch.tensor(first), 7, lengths=[3, 0, 7])[0].tolist()

    assert count([1, 2, 3]) == [4, 2, 10]
    with pytest.warns(UserWarning, match="an integer of"):
        assert count([1, 2**24 + 1, 3]) == [4, 2**24 + 1, 10]


def test_a_solve_by_a_badly_conditioned_factor_keeps_its_digits():
    def solve(small):
        factor = torch.tensor([[1.1, 0], [0.9, small]]).expand(3, 2, 2)
        return bt.scan(lambda h, x: (h, torch.cholesky_solve(x[..., :2, None], h)), factor, XS)

    for small in 1, 0.006:
        assert_as_plain(lambda small=small: solve(small), rtol=1e-4, atol=1e-5)


def test_a_lazy_conjugate_may_take_the_place_of_a_plain_tensor():
    def run(xs, weight):
        return bt.scan(lambda h, x: (h * weight.imag + x.real * x.imag, h), FIRST, xs)

    xs = torch.complex(XS, XS.cos())
    assert_as_plain(lambda: run(xs, xs[0, 0]))
    assert_as_plain(lambda: run(xs.conj(), xs[0, 0].conj()))


def test_no_sample_of_vmap_takes_the_branch_of_the_first():
    def run(leak):
        return bt.scan(lambda h, x: (h * leak + x if leak > 0 else x, h), FIRST, XS)

    with pytest.warns(UserWarning, match="sample to sample"), pytest.raises(RuntimeError, match="vmap"):
        vmap(run)(torch.tensor([0.5, -0.5]))


def test_a_mapped_weight_may_be_added_in_place():
    def run(leak):
        return bt.scan(lambda h, x: (h * torch.zeros_like(leak).add_(leak) + x, h), FIRST, XS)

    assert_as_plain(lambda: vmap(run)(XS[0]))
