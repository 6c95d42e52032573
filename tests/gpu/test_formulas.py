"""Integers, small solves, complex numbers and their checks reach the GPU's kernels as ordinary operations."""

import pytest
import torch
from gpu_checks import DEVICE, Stepper, assert_scan_matches, moved

import backthrough as bt

pytestmark = [pytest.mark.usefixtures("no_trial"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def chooses(_, state, x):
    h, place = state
    h = (h + x * h.gather(1, place[:, None])).tanh()
    return (h, h.argmax(1)), place


def solves(_, state, x):
    h, place = state
    matrix = h[:, :, None] * h[:, None] + torch.eye(3, device=DEVICE)
    return (torch.linalg.solve(matrix, x[..., None])[..., 0], place), matrix.logdet()


def turns(_, state, x):
    h, place = state
    z = (1j * h).exp() * torch.complex(x, h)
    return (z.imag, place), z.abs()


def example():
    torch.manual_seed(0)
    return moved(((torch.randn(2, 3), torch.tensor([2, 0])), torch.randn(2, 2, 3)))


@pytest.mark.filterwarnings("error:Running on the reference loop")
@pytest.mark.parametrize("step", [chooses, solves, turns])
def test_a_formula_matches_float64(step):
    assert_scan_matches(Stepper(step), *example())


def test_a_failed_check_is_seen():
    def step(count, x):
        return count * 4099 + (x > 0)[:, 0], None

    (_, count), xs = example()
    with pytest.warns(UserWarning, match="an integer of"):
        found, _ = bt.scan(step, count, xs)
    with bt.reference():
        assert torch.equal(found, bt.scan(step, count, xs)[0])
