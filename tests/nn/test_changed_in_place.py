"""What the plain loop lets a caller change in place, the kernels do too."""

import pytest
import torch
from layer_checks import assert_close

import backthrough as bt
from backthrough.structure import Recursive, from_terms


@pytest.mark.parametrize("shape", [(2, 3), (), (2, 40, 40), (300, 1024)])
def test_the_results_of_a_scan_may_be_changed_in_place(shape):
    weight, xs = torch.rand(shape, requires_grad=True), torch.randn(3, *shape)

    def step(h, x):
        h = 0.5 * h + torch.tanh(weight * h + x)
        return h, h

    def gradient():
        last, ys = bt.scan(step, torch.ones(shape), xs)
        last.mul_(3)
        ys[1] = 0
        return torch.autograd.grad(last.sum() + ys.sum(), weight)

    with bt.reference():
        expected = gradient()
    assert_close(gradient(), expected)


@pytest.mark.parametrize("cell", ["lstm", "mlstm", "tree"])
def test_the_results_of_a_layer_may_be_changed_in_place(cell):
    layer = Recursive("lstm", 3, 4) if cell == "tree" else bt.nn.Recurrent(cell, 3, 4)
    x = torch.randn(3, 3)

    def gradients():
        if cell == "tree":
            results = [layer(from_terms("f(a,b)"), x, all_nodes=True)]
        else:
            output, last = layer(x[:, None])
            results = [output, *last]
        return torch.autograd.grad(sum(each.mul_(3).sum() for each in results), [*layer.parameters()])

    with bt.reference():
        expected = gradients()
    assert_close(gradients(), expected)
