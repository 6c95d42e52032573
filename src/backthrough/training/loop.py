"""The one fit loop: schedule, clip, step, validate, stop, and keep the best epoch."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from backthrough.training.history import Epoch, History
from backthrough.training.optimisers import Optimiser
from backthrough.training.problem import B, N, Problem, S

# Adam and saturating gates can keep a wrecked model finite, so ending this many times worse than
# the untrained model counts as divergence too.
WRECKED = 10


class _Diverged(Exception):
    pass


def train(
    problem: Problem[S, N, B],
    model: N,
    rng: np.random.Generator,
    *,
    share: float = 1.0,
    on_batch: Callable[[float], None] = lambda progress: None,
    on_epoch: Callable[[Epoch], None] = lambda epoch: None,
) -> History:
    """Train `model`, and leave it in evaluation mode with the weights of its best epoch.

    Divergence is recorded in the history, not raised. Time spent in `on_epoch` is not counted.
    A `share` under 1 runs through the whole schedule in that share of the updates, with fewer and shorter epochs.
    """
    settings = problem.settings
    optimisers = problem.optimisers(model)
    untrained = _validate(problem, model)
    passes = round(share * settings.epochs, 9)
    planned = math.ceil(passes)
    epochs: list[Epoch] = []
    best: Epoch | None = None
    best_weights: dict[str, Tensor] = {}
    updates, seconds = 0, 0.0

    for number in range(1, planned + 1):
        started = time.perf_counter()
        model.train()
        batches = problem.batches(rng)
        batches = batches[: max(round(len(batches) * passes / planned), 1)]
        losses, norms = [], []
        try:
            for index, batch in enumerate(batches):
                progress = (number - 1 + (index + 0.5) / len(batches)) / planned
                pace = problem.schedule(progress)
                for loss in problem.losses(model, batch):
                    losses.append(_finite(loss.item(), "the training loss"))
                    norms.append(_descend(loss, optimisers, pace, settings.clip))
                on_batch(progress)
            validation = _finite(_validate(problem, model), "the validation loss")
        except _Diverged as cause:
            return History(epochs=tuple(epochs), diverged=f"{cause} in epoch {number}")
        updates += len(losses)
        seconds += time.perf_counter() - started
        epoch = Epoch(
            epoch=number,
            updates=updates,
            seconds=seconds,
            training_loss=statistics.fmean(losses),
            validation_loss=validation,
            gradient_norm=statistics.median(norms),
            clipped=statistics.fmean(0 < settings.clip < norm for norm in norms),
        )
        epochs.append(epoch)
        on_epoch(epoch)
        if best is None or validation < best.validation_loss:
            best = epoch
            best_weights = {name: value.clone() for name, value in model.state_dict().items()}
        elif number - best.epoch >= settings.patience:
            break

    assert best is not None
    if 0 < WRECKED * untrained < best.validation_loss:
        growth = f"the validation loss grew from {untrained:.3g} to {best.validation_loss:.3g}"
        return History(epochs=tuple(epochs), diverged=growth)
    model.load_state_dict(best_weights)
    return History(epochs=tuple(epochs), best_epoch=best.epoch)


def _descend(loss: Tensor, optimisers: Sequence[Optimiser], pace: float, clip: float) -> float:
    """Take one clipped step of all the optimisers, and return the gradient's norm before clipping."""
    for optimiser in optimisers:
        for weight in optimiser.weights:
            weight.grad = None
    loss.backward()
    with torch.no_grad():
        gradients = [gradient for optimiser in optimisers for gradient in optimiser.gradients()]
        norm = _norm(gradients)
        if math.isinf(norm):  # The squares may have overflowed, and clipping can still save the fit.
            norm = _norm([gradient.cpu().double() for gradient in gradients])
        _finite(norm, "the gradient")
        if 0 < clip < norm:
            torch._foreach_mul_(gradients, clip / norm)
        for optimiser in optimisers:
            optimiser.step(pace)
    return norm


def _norm(tensors: list[Tensor]) -> float:
    return float(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(tensors)))) if tensors else 0.0


def _validate(problem: Problem[S, N, B], model: N) -> float:
    model.eval()
    with torch.no_grad():
        return float(problem.validation_loss(model))


def _finite(value: float, what: str) -> float:
    if not math.isfinite(value):
        raise _Diverged(f"{what} became {'NaN' if math.isnan(value) else 'infinite'}")
    return value
