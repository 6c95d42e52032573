"""The one fit loop: schedule, clip, step, validate, stop, and keep the best epoch."""

import math
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from backthrough.training.history import Epoch, History
from backthrough.training.problem import B, N, Problem, S
from backthrough.training.sparse import rows_of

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
    descent = _Descent(model, problem.optimizers(model), settings.clip)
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
                descent.scale_rates(problem.schedule(progress))
                for loss in problem.losses(model, batch):
                    losses.append(_finite(loss.item(), "the training loss"))
                    norms.append(descent.step(loss))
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


class _Descent:
    """Clipped steps of several optimisers as one."""

    def __init__(self, model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], clip: float) -> None:
        self.weights = list(model.parameters())
        self.optimizers = optimizers
        self.clip = clip
        self.peak_rates = [(group, group["lr"]) for each in optimizers for group in each.param_groups]

    def scale_rates(self, factor: float) -> None:
        for group, peak in self.peak_rates:
            group["lr"] = peak * factor

    def step(self, loss: Tensor) -> float:
        """One update. Returns the gradient's norm before clipping."""
        for weight in self.weights:
            weight.grad = None
        loss.backward()
        gradients = [_dense_gradient(weight) for weight in self.weights if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients).item()
        if math.isinf(norm):  # the squares may have overflowed, and clipping can still save the fit
            norm = nn.utils.get_total_norm([gradient.cpu().double() for gradient in gradients]).item()
        _finite(norm, "the gradient")
        if 0 < self.clip < norm:
            torch._foreach_mul_(gradients, self.clip / norm)
        for optimizer in self.optimizers:
            optimizer.step()
        return norm


def _dense_gradient(weight: Tensor) -> Tensor:
    """The gradient, or a view of the rows that a sparse one touches."""
    assert weight.grad is not None
    return rows_of(weight)[1] if weight.grad.is_sparse else weight.grad


def _validate(problem: Problem[S, N, B], model: N) -> float:
    model.eval()
    with torch.no_grad():
        return float(problem.validation_loss(model))


def _finite(value: float, what: str) -> float:
    if not math.isfinite(value):
        raise _Diverged(f"{what} became {'NaN' if math.isnan(value) else 'infinite'}")
    return value
