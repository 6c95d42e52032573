"""One epoch of `compare text` on GoEmotions, beside the same model in plain PyTorch.

    python benchmarks/text_epoch.py $BACKTHROUGH_DATA/text/goemotions.csv.gz

Both have embeddings of 64, a bidirectional layer of 64 units, max pooling, dropout of 0.3 and batches of 64, and
run in the same loop, with clipping and validation. The plain model has torch.nn's layer on packed sequences and
AdamW on every weight. Further rows take our choices away one at a time. Compiling is not timed.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from backthrough.settings.text import TextSettings
from backthrough.tasks.text import TextTask
from backthrough.tasks.text.fold import TextFold
from backthrough.training.history import Epoch
from backthrough.training.loop import train
from backthrough.training.problem import Problem

WIDTH = 64
TORCH_LAYERS = {"gru": nn.GRU, "lstm": nn.LSTM}
VARIANTS = {  # model, batches
    "ours": ("ours", "length"),
    "ours, random batches": ("ours", "random"),
    "ours, dense embedding updates": ("dense", "length"),
    "plain, length buckets": ("plain", "length"),
    "plain": ("plain", "random"),
}


class Plain(nn.Module):
    def __init__(self, cell: str, tokens: int, categories: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(tokens, WIDTH)
        self.recurrent = TORCH_LAYERS[cell](WIDTH, WIDTH, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.3)
        self.head = nn.Linear(2 * WIDTH, categories)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        x = self.dropout(self.embedding(ids))
        packed = pack_padded_sequence(x, lengths.clamp(min=1), batch_first=True, enforce_sorted=False)
        output, _ = pad_packed_sequence(self.recurrent(packed)[0], batch_first=True, padding_value=-1)
        return self.head(self.dropout(output.max(1).values))


class DenseFold(TextFold):
    optimisers = Problem.optimisers


def epoch(fold: TextFold, cell: str, kind: str, batches: str) -> Epoch:
    torch.manual_seed(0)
    settings = replace(fold.settings, batches=batches)
    parts = fold.preparation, fold.corpus, fold.inputs, fold.split, fold.blocks
    fold = (TextFold if kind == "ours" else DenseFold)(settings, *parts)
    if kind == "plain":
        model = Plain(cell, fold.preparation.reader.learned, len(fold.corpus.categories))
    else:
        model = fold.new_model(cell, WIDTH)
        model.embedding.sparse = kind == "ours"
    return train(fold, model, np.random.default_rng(0)).epochs[0]


def padding(fold: TextFold, batches: Sequence[np.ndarray]) -> float:
    padded = sum(len(rows) * fold.lengths[rows].max() for rows in batches)
    return 1 - fold.lengths[fold.split.train].sum() / padded


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cells", nargs="+", choices=TORCH_LAYERS, default=list(TORCH_LAYERS))
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    sizes = {"embedding": WIDTH, "batch_size": 64, "dropout": 0.3, "epochs": 1}
    fold = TextTask(options.data, TextSettings(text="text", split_column="split", **sizes)).fold(0)
    warm_up = replace(fold, split=fold.split._replace(train=fold.split.train[:1024]))

    print(f"{len(fold.split.train):,} texts, {torch.get_num_threads()} threads")
    for batches in ("length", "random"):
        drawn = replace(fold, settings=replace(fold.settings, batches=batches)).batches(
            np.random.default_rng(0)
        )
        print(f"Batches by {batches} are {padding(fold, drawn):.0%} padding.")
    for cell in options.cells:
        for name in options.variants:
            epoch(warm_up, cell, *VARIANTS[name])
        rounds = [
            [epoch(fold, cell, *VARIANTS[name]).seconds for name in options.variants]
            for _ in range(options.repeats)
        ]
        seconds = dict(zip(options.variants, np.median(rounds, axis=0), strict=True))
        for name, time in seconds.items():
            share = f", {time / seconds['plain']:.2f} of plain" if "plain" in seconds else ""
            print(f"{cell}, {name}: {time:.2f} s{share}", flush=True)


if __name__ == "__main__":
    main()
