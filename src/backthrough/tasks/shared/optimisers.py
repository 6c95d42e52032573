"""A network with a table of embeddings needs a second optimiser for it."""

from torch import nn, optim

from backthrough.settings import Settings
from backthrough.training.problem import adamw
from backthrough.training.sparse import RowAdagrad

WITH_EMBEDDINGS = "AdamW, and Adagrad for the embeddings, on a one-cycle schedule"
FROM_SCRATCH, PRETRAINED = 40, 5  # These multiply the learning rate. Pretrained vectors need only a nudge.


def with_embeddings(
    model: nn.Module, table: nn.Embedding, settings: Settings, boost: float = FROM_SCRATCH
) -> list[optim.Optimizer]:
    """Give `table` to Adagrad, at `boost` times the learning rate, and the rest of `model` to AdamW."""
    dense = [weight for weight in model.parameters() if weight is not table.weight]
    return [adamw(dense, settings), RowAdagrad([table.weight], boost * settings.learning_rate)]
