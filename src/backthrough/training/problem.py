"""What the fit loop asks of a task."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from backthrough.settings import Settings
from backthrough.training.optimisers import AdamW, Optimiser

WARM_UP = 0.15

S = TypeVar("S", bound=Settings)
N = TypeVar("N", bound=nn.Module)  # the network
B = TypeVar("B")  # a light description of a batch


class Problem(ABC, Generic[S, N, B]):
    """Training and validation data, and the loss on them.

    The loop sets the model's mode, seeds PyTorch, clips, steps and stops. The model may be on
    any device: move each batch to `device_of(model)`.
    """

    settings: S

    @abstractmethod
    def batches(self, rng: np.random.Generator) -> Sequence[B]:
        """One epoch's batches, as light descriptions such as arrays of indices.

        All order comes from `rng`, so that every cell sees the same batches. Length buckets,
        whole groups, and one batch or one case an update are all decided here.
        """

    def updates_an_epoch(self) -> int:
        """Count them, or at least the batches."""
        return len(self.batches(np.random.default_rng(0)))

    @abstractmethod
    def losses(self, model: N, batch: B) -> Iterator[Tensor]:
        """Yield a scalar loss for each update: one a batch, or one a chunk under truncation."""

    @abstractmethod
    def validation_loss(self, model: N) -> float:
        """The figure that picks the best epoch, lower being better. Runs without gradients."""

    def optimisers(self, model: N) -> list[Optimiser]:
        """Optimisers that between them hold every trained weight."""
        return [adamw(model.parameters(), self.settings)]

    def schedule(self, progress: float) -> float:
        """The factor on every learning rate, as `progress` goes from 0 to 1: one cycle."""
        if progress < WARM_UP:
            return 0.04 + 0.96 * progress / WARM_UP
        return 0.5 + 0.5 * math.cos(math.pi * (progress - WARM_UP) / (1 - WARM_UP))


def adamw(weights: Iterable[Tensor], settings: Settings, pace: float = 1) -> Optimiser:
    """Make the usual optimiser, at `pace` times the learning rate."""
    return AdamW(weights, pace * settings.learning_rate, settings.weight_decay)


def device_of(model: nn.Module) -> torch.device:
    """Where a model's weights are."""
    return next(model.parameters()).device
