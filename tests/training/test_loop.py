import math

import numpy as np
import pytest
import torch
from torch import nn

from backthrough.settings import Settings
from backthrough.training.loop import train
from backthrough.training.optimisers import Optimiser, RowAdagrad
from backthrough.training.problem import Problem


class Plain(Optimiser):
    def step(self, pace):
        for weight in self.weights:
            if weight.grad is not None:
                weight -= self.rate * pace * weight.grad


class Scripted(Problem):
    """Plain gradient descent at a constant rate, with validation losses read from a list."""

    def __init__(self, loss, validation=None, chunks=1, **settings):
        self.settings = Settings(**{"learning_rate": 1, "clip": 0} | settings)
        self.loss, self.chunks = loss, chunks
        self.script = iter(validation or [1.0] * 100)  # the first is the untrained model's

    def batches(self, rng):
        return [None]

    def losses(self, model, batch):
        assert model.training
        for _ in range(self.chunks):
            yield self.loss(model)

    def validation_loss(self, model):
        assert not model.training and not torch.is_grad_enabled()
        return next(self.script)

    def optimisers(self, model):
        return [Plain(model.parameters(), self.settings.learning_rate)]

    def schedule(self, progress):
        return 1.0


def fit(problem, model=None):
    model = model or nn.Linear(1, 1, bias=False)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    return model, train(problem, model, np.random.default_rng(0))


def climb(model):
    return -model.weight.sum()  # the weight rises by the rate at each update


def test_it_stops_when_patience_runs_out_and_keeps_the_best_epoch():
    model, history = fit(Scripted(climb, [9, 5, 3, 4, 3, 1], epochs=10, patience=2))
    assert [epoch.validation_loss for epoch in history.epochs] == [5, 3, 4, 3]
    assert (history.best_epoch, model.weight.item(), model.training) == (2, 2, False)


def test_each_yielded_loss_is_an_update():
    model, history = fit(Scripted(climb, chunks=3, epochs=1))
    assert (history.epochs[0].updates, model.weight.item()) == (3, 3)
    assert history.epochs[0].training_loss == -1


def test_the_schedule_scales_the_rate():
    problem = Scripted(climb, [3, 2, 1], epochs=2)
    problem.schedule = lambda progress: progress
    assert fit(problem)[0].weight.item() == 0.25 + 0.75


def test_the_default_schedule_rises_to_the_peak_and_falls_to_zero():
    factors = [Problem.schedule(None, progress) for progress in np.linspace(0, 1, 101)]
    peak = int(np.argmax(factors))
    assert (factors[peak], factors[-1]) == pytest.approx((1, 0))
    assert all(np.diff(factors[: peak + 1]) > 0) and all(np.diff(factors[peak:]) < 0)


@pytest.mark.parametrize("sparse", [False, True])
def test_clipping_takes_dense_and_sparse_gradients_together(sparse):
    def loss(model):  # gradients of 4, summed over two look-ups, and of 3
        return 2 * model[0](torch.tensor([1, 1])).sum() + 3 * model[1].weight.sum()

    model = nn.Sequential(nn.Embedding(3, 1, sparse=sparse), nn.Linear(1, 1, bias=False))
    problem = Scripted(loss, epochs=1, clip=1)
    if sparse:  # Its step is 0.8 / √(0.36 + 0.8²).
        problem.optimisers = lambda _: [RowAdagrad(model[0].weight, 1, 0.36), Plain([model[1].weight], 1)]
    model, history = fit(problem, model)
    assert model[0].weight.flatten().tolist() == pytest.approx([0, -0.8, 0])
    assert model[1].weight.item() == pytest.approx(-0.6)
    assert (history.epochs[0].gradient_norm, history.epochs[0].clipped) == (5, 1)


def test_clipping_saves_a_gradient_whose_square_overflows():
    model, history = fit(Scripted(lambda model: 1e30 * climb(model), epochs=1, clip=1), nn.Linear(4, 1))
    assert history.diverged is None
    assert model.weight.flatten().tolist() == pytest.approx([0.5] * 4)


@pytest.mark.parametrize(
    ("loss", "validation", "cause"),
    [
        (lambda model: climb(model) * math.nan, None, "the training loss became NaN in epoch 1"),
        (lambda model: model.weight.sqrt().sum(), None, "the gradient became infinite in epoch 1"),
        (climb, [1, 1, math.nan], "the validation loss became NaN in epoch 2"),
        (climb, [1, 500, 400], "the validation loss grew from 1 to 400"),
    ],
)
def test_divergence_is_recorded_with_its_cause(loss, validation, cause):
    history = fit(Scripted(loss, validation, epochs=2))[1]
    assert (history.diverged, history.best_epoch) == (cause, None)
