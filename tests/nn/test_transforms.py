"""`torch.func.vmap` and `grad` stay on the kernels, and give what a loop over the samples gives in PyTorch."""

import pytest
import torch
from layer_checks import assert_close, launches, uneven_sum
from torch import nn
from torch.func import functional_call, grad, jacrev, stack_module_state, vmap

import backthrough as bt
from backthrough.structure import Recursive, from_terms

pytestmark = pytest.mark.filterwarnings("error:Running on the reference loop")

LENGTHS = torch.tensor([6, 2, 5])


class Scanned(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.leak = nn.Linear(4, 4), nn.Parameter(torch.randn(4))

    def forward(self, x):
        def step(h, frame):
            h = self.leak.sigmoid() * h + torch.tanh(self.layer(h) + frame * x[0])
            return h, h.sin()

        return bt.scan(step, torch.zeros(3, 4), x, reverse=True)


class Ragged(bt.nn.Recurrent):
    def forward(self, x):
        return super().forward(x, lengths=LENGTHS)


class Tree(Recursive):
    forest = from_terms("f(g(a), a)")

    def forward(self, x):
        return super().forward(self.forest, x[0])


class Mine(bt.cells.GRU):
    pass


MODELS = {
    "scan": Scanned,
    "drop-in": lambda: bt.nn.LSTM(4, 5),
    "cell": lambda: Ragged(Mine, 4, 5),
    "tree": lambda: Tree("rnn", 4, 5),
}


@pytest.fixture(params=[pytest.param(k, marks=[pytest.mark.slow] * (k in ("cell", "tree"))) for k in MODELS])
def make(request):
    torch.manual_seed(0)
    return MODELS[request.param]


def plain_gradients(model, x):
    with bt.reference():
        return torch.autograd.grad(uneven_sum(model(x)), [*model.parameters()])


def stacked(samples):
    return [torch.stack(each) for each in zip(*samples, strict=True)]


def test_gradients_for_each_sample(make):
    model, xs = make(), torch.randn(6, 7, 3, 4)
    loss = grad(lambda weights, x: uneven_sum(functional_call(model, weights, x)))
    with launches() as calls:
        found = vmap(loss, (None, 1))(dict(model.named_parameters()), xs)
    assert calls.call_count > 7
    assert_close([*found.values()], stacked(plain_gradients(model, x) for x in xs.unbind(1)))


def test_an_ensemble_trains_by_autograd(make):
    models, x = [make() for _ in range(3)], torch.randn(6, 3, 4)
    weights, _ = stack_module_state(models)
    with launches() as calls:
        vmap(lambda own: uneven_sum(functional_call(models[0], own, x)))(weights).sum().backward()
    assert calls.called
    assert_close(
        [each.grad for each in weights.values()], stacked(plain_gradients(each, x) for each in models)
    )


def test_samples_that_share_weights_are_one_launch_and_nest(make):
    model, xs = make(), torch.randn(2, 5, 6, 3, 4)
    with launches() as calls:
        found = vmap(vmap(lambda x: uneven_sum(model(x))))(xs)
    assert calls.call_count == (10 if isinstance(model, Tree) else 1)
    with bt.reference():
        expected = torch.stack([uneven_sum(model(x)) for x in xs.flatten(0, 1)]).view(2, 5)
    weights = [*model.parameters()]
    assert_close(*([each, torch.autograd.grad(each.sum(), weights)] for each in (found, expected)))


def test_jacobians_and_second_derivatives():
    model, x = Scanned(), torch.randn(6, 3, 4)

    def both():
        return jacrev(lambda x: model(x)[0])(x), grad(
            lambda x: grad(lambda x: uneven_sum(model(x)))(x).square().sum()
        )(x)

    with launches() as calls:
        found = both()
    with bt.reference():
        assert calls.called
        assert_close(found, both())


def test_a_noisy_step_keeps_vmaps_own_rules():
    def run(x):
        return bt.scan(lambda h, x: (h + x * torch.rand_like(x), None), x[0], x)[0]

    with pytest.warns(UserWarning, match="draws noise"):
        found = vmap(run, randomness="different")(torch.ones(2, 5, 3, 4))
    assert not torch.equal(*found)
