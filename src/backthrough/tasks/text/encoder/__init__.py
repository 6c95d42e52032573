"""With `--encoder`, the cells read the token states of a frozen pretrained transformer.

`identity` says which model that is and where its files lie, `conventions` how it wants its texts, `transformer`
runs it, `cache` keeps what it gave, and `states` serves that to the networks in batches.
"""

from backthrough.tasks.text.encoder.identity import Encoder
from backthrough.tasks.text.encoder.states import States

__all__ = ["Encoder", "States"]
