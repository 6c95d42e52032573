"""A network embeds a text, runs a recurrent layer over it, pools, and gives a logit for each category."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from backthrough.settings.text import TextSettings
from backthrough.tasks import CellClass
from backthrough.tasks.shared.arrays import Logits
from backthrough.tasks.shared.batches import by_length
from backthrough.tasks.shared.layers import pool, recurrent_layer
from backthrough.tasks.text.encoder import Encoder, States
from backthrough.tasks.text.tokens import UNKNOWN, Tokens
from backthrough.training.problem import device_of

Inputs = Tokens | States

_FIRST_SPREAD = 0.1
_STATE_SPREAD = 0.3
_TOKENS_AT_ONCE = 8192

PACES = {"head": 4, "mix": 5, "narrow": 0.2}
"""These multiply the learning rate of a `StateNetwork`'s parts, as Adam moves every weight at one pace.

The head and the mix have far to go, and a slow head leaves the rare categories half learned. Each step of the
narrowing adds to that of the layer's own input weights.
"""


class TextNetwork(nn.Module):
    """A network turns a batch of texts and their lengths into (B, categories) logits."""

    def __init__(
        self, cell: CellClass, hidden: int, *, width: int, categories: int, settings: TextSettings
    ) -> None:
        super().__init__()
        self.pooling, self.dropout = settings.pooling, settings.dropout
        self.recurrent = recurrent_layer(cell, width, hidden, settings, bidirectional=settings.bidirectional)
        outputs = sum(each.state_sizes[0] for each in self.recurrent.cells[-1 - settings.bidirectional :])
        self.head = nn.Linear(outputs, categories)

    def forward(self, texts: Tensor, lengths: Tensor) -> Tensor:
        output, _ = self.recurrent(self.embed(texts), lengths=lengths)
        pooled = pool(output, lengths.to(output.device), self.pooling, self.recurrent.bidirectional)
        logits: Tensor = self.head(nn.functional.dropout(pooled, self.dropout, self.training))
        return logits

    def embed(self, texts: Tensor) -> Tensor:
        """Give the layer its (T, B, width) input."""
        raise NotImplementedError

    def _dropped(self, x: Tensor, share: float) -> Tensor:
        """Apply one dropout mask to all of a text's tokens."""
        return x * nn.functional.dropout(x.new_ones(x.shape[1:]), share) if self.training and share else x


class TokenNetwork(TextNetwork):
    """This network reads (B, T) token ids.

    The ids below `learned` have a trained embedding. With `vectors`, that is an offset from the token's
    fixed vector, so a word that training never saw still lies among its neighbours.
    """

    vectors: Tensor | None

    def __init__(
        self,
        cell: CellClass,
        hidden: int,
        *,
        learned: int,
        width: int,
        categories: int,
        vectors: NDArray[np.float32] | None,
        settings: TextSettings,
    ) -> None:
        first = torch.zeros(learned, width)
        if vectors is None:
            first.normal_().mul_(_FIRST_SPREAD)
        super().__init__(cell, hidden, width=width, categories=categories, settings=settings)
        self.embedding = nn.Embedding.from_pretrained(first, freeze=settings.freeze_vectors, sparse=True)
        # The run stores the vectors once, and not with every model.
        fixed = None if vectors is None else torch.from_numpy(vectors)
        self.register_buffer("vectors", fixed, persistent=False)

    def embed(self, texts: Tensor) -> Tensor:
        ids = texts.T.contiguous()
        if self.vectors is None:
            return self._dropped(self.embedding(ids), self.dropout)
        trained = ids.masked_fill(ids >= self.embedding.num_embeddings, UNKNOWN)
        return self._dropped(
            self.embedding(trained) + nn.functional.embedding(ids, self.vectors), self.dropout
        )


class StateNetwork(TextNetwork):
    """This network reads an encoder's (B, T, layers, width) states: x = W Σ softmax(a)ₗ · stateₗ."""

    def __init__(
        self,
        cell: CellClass,
        hidden: int,
        *,
        encoder: Encoder,
        width: int,
        categories: int,
        settings: TextSettings,
    ) -> None:
        super().__init__(cell, hidden, width=width, categories=categories, settings=settings)
        self.mix = nn.Parameter(torch.zeros(len(encoder.layers)))
        self.narrow = nn.Linear(encoder.width, width, bias=False)

    def embed(self, texts: Tensor) -> Tensor:
        weights = self.mix.softmax(0) * _STATE_SPREAD
        layers = texts.permute(2, 1, 0, 3).to(weights.dtype, memory_format=torch.contiguous_format)
        mixed = (weights[None] @ layers.flatten(1)).view(layers.shape[1:])
        x: Tensor = self.narrow(self._dropped(mixed, self.dropout))
        return x


def network_logits(model: TextNetwork, inputs: Inputs, limit: int) -> Logits:
    """Compute the logits of any number of texts, in bounded memory."""
    logits = np.empty((len(inputs), model.head.out_features), np.float32)
    lengths = np.minimum(inputs.lengths, limit)
    for rows in by_length(lengths, _TOKENS_AT_ONCE):
        logits[rows] = model(*as_inputs(model, *inputs.padded(rows, limit))).cpu().numpy()
    return logits


def as_inputs(model: nn.Module, texts: NDArray[Any], lengths: NDArray[np.intp]) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(texts).to(device_of(model)), torch.from_numpy(lengths)
