"""A step may ask what a stand-in tensor cannot answer for every step."""

import pytest
import torch
from layer_checks import assert_close, launches, plain_scan

import backthrough as bt

WEIGHT = torch.full((3,), 0.5, requires_grad=True)


def results(scan, condition):
    def step(h, x):
        return (WEIGHT * h + x if condition(h, x) else WEIGHT * h - x), None

    return scan(step, torch.ones(2, 3), torch.arange(24.0).view(3, 4, 2).permute(1, 2, 0))[0]


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        (lambda h, x: x.requires_grad, "requires_grad"),
        (lambda h, x: (2 * h).requires_grad, "requires_grad"),
        (lambda h, x: h.grad_fn is None, "grad_fn"),
        (lambda h, x: h.is_leaf, "is_leaf"),
        (lambda h, x: x.is_contiguous(), "is_contiguous"),
        (lambda h, x: x.stride(-1) == 1, "stride"),
    ],
)
def test_a_question_about_autograd_or_memory_gets_each_steps_own_answer(condition, cause):
    with pytest.warns(UserWarning, match=cause):
        assert_close(results(bt.scan, condition), results(plain_scan, condition))


def test_a_step_may_ask_for_inference_mode():
    def condition(h, x):
        return torch.is_inference_mode_enabled()

    with torch.inference_mode(), pytest.warns(UserWarning, match="inference mode"):
        assert_close(results(bt.scan, condition), results(plain_scan, condition))


def test_a_step_may_read_a_file(tmp_path):
    (tmp_path / "signs").write_text("+\n-\n-\n+\n")

    def from_file(scan):
        with open(tmp_path / "signs") as file:
            return results(scan, lambda h, x: file.readline() == "+\n")

    with pytest.warns(UserWarning, match="from a file"):
        assert_close(from_file(bt.scan), from_file(plain_scan))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        if x.requires_grad:
            ctx.save_for_backward(x)
        return (x > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0] ** 2)


def test_a_weight_and_a_custom_function_may_still_ask():
    def step(h, x):
        return Spike.apply(h * WEIGHT - x) + WEIGHT.requires_grad, None

    given = step, torch.ones(2, 3), torch.linspace(-1, 1, 24).view(4, 2, 3)
    with launches() as calls:
        found = torch.autograd.grad(bt.scan(*given)[0].sum(), WEIGHT)
    assert calls.call_count == 2
    assert_close(found, torch.autograd.grad(plain_scan(*given)[0].sum(), WEIGHT))
