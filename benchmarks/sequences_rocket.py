"""Set the baseline `rocket` beside aeon's MiniRocket on the Japanese vowels.

    python benchmarks/sequences_rocket.py data/sequences [--seeds 5]

aeon takes sequences of one length, so it gets them in both usual ways: padded with zeros, and stretched. It is
fitted to the whole training file, while `rocket` gives 15% of that up for validation.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from aeon.classification.convolution_based import MiniRocketClassifier
from aeon.datasets import load_from_ts_file

import backthrough as bt


def padded(sequence: np.ndarray, length: int) -> np.ndarray:
    return np.pad(sequence, ((0, 0), (0, length - sequence.shape[1])))


def stretched(sequence: np.ndarray, length: int) -> np.ndarray:
    steps = sequence.shape[1]
    return np.stack(
        [np.interp(np.linspace(0, steps - 1, length), np.arange(steps), each) for each in sequence]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    files = [options.folder / f"JapaneseVowels_{part}.ts" for part in ("TRAIN", "TEST")]

    with tempfile.TemporaryDirectory() as out:
        run = bt.compare_sequences(
            files[0], test=files[1], cells="gru", seeds=1, epochs=1, out=out, quiet=True
        )
        print(f"rocket: accuracy {run.scores['accuracy']['rocket']:.3f}")

    (train, known), (test, truth) = (load_from_ts_file(str(file)) for file in files)
    length = max(each.shape[1] for each in [*train, *test])
    for way in (padded, stretched):
        x, new = (np.stack([way(each, length) for each in part]) for part in (train, test))
        scores = [
            MiniRocketClassifier(random_state=seed).fit(x, known).score(new, truth)
            for seed in range(options.seeds)
        ]
        print(
            f"MiniRocket, {way.__name__}: accuracy {np.mean(scores):.3f} ({min(scores):.3f} to {max(scores):.3f})"
        )


if __name__ == "__main__":
    main()
