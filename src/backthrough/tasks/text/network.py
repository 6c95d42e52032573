"""The network: embeddings, a recurrent layer, pooling, and a logit for each category."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from backthrough.settings.text import TextSettings
from backthrough.tasks import CellClass
from backthrough.tasks.shared.arrays import Logits
from backthrough.tasks.shared.batches import by_length
from backthrough.tasks.shared.layers import pool, recurrent_layer
from backthrough.tasks.text.tokens import UNKNOWN, Tokens
from backthrough.training.problem import device_of

_FIRST_SPREAD = 0.1
_TOKENS_AT_ONCE = 8192


class Network(nn.Module):
    """From (B, T) token ids and their lengths to (B, categories) logits.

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
        super().__init__()
        self.pooling, self.dropout = settings.pooling, settings.dropout
        first = torch.zeros(learned, width)
        if vectors is None:
            first.normal_().mul_(_FIRST_SPREAD)
        self.embedding = nn.Embedding.from_pretrained(first, freeze=False, sparse=True)
        # The run stores the vectors once, and not with every model.
        fixed = None if vectors is None else torch.from_numpy(vectors)
        self.register_buffer("vectors", fixed, persistent=False)
        self.recurrent = recurrent_layer(cell, width, hidden, settings, bidirectional=settings.bidirectional)
        outputs = sum(each.state_sizes[0] for each in self.recurrent.cells[-1 - settings.bidirectional :])
        self.head = nn.Linear(outputs, categories)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        output, _ = self.recurrent(self._embed(ids.T.contiguous()), lengths=lengths)
        pooled = pool(output, lengths.to(output.device), self.pooling, self.recurrent.bidirectional)
        logits: Tensor = self.head(nn.functional.dropout(pooled, self.dropout, self.training))
        return logits

    def _embed(self, ids: Tensor) -> Tensor:
        x: Tensor
        if self.vectors is None:
            x = self.embedding(ids)
        else:
            trained = ids.masked_fill(ids >= self.embedding.num_embeddings, UNKNOWN)
            x = self.embedding(trained) + nn.functional.embedding(ids, self.vectors)
        if self.training and self.dropout:  # one mask for all of a text's tokens
            x = x * nn.functional.dropout(x.new_ones(x.shape[1:]), self.dropout)
        return x


def network_logits(model: Network, tokens: Tokens, limit: int) -> Logits:
    """The logits of any number of texts, in bounded memory."""
    logits = np.empty((len(tokens), model.head.out_features), np.float32)
    lengths = np.minimum(tokens.lengths, limit)
    for rows in by_length(lengths, _TOKENS_AT_ONCE):
        logits[rows] = model(*as_inputs(model, *tokens.padded(rows, limit))).cpu().numpy()
    return logits


def as_inputs(model: nn.Module, ids: NDArray[np.intp], lengths: NDArray[np.intp]) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(ids).to(device_of(model)), torch.from_numpy(lengths)
