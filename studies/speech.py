"""Chung et al.'s comparison on raw speech: read 20 samples, and predict the next 10 with a mixture of Gaussians.

    python studies/speech.py data/sequences/spoken_digits.zip

Their recordings are private, so this uses the Free Spoken Digit Dataset, with the parts that its index names.
"""

import io
import math
import time
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
import torch
from plotting import BASELINE, COLOURS, panels, study_parser
from torch import Tensor, nn

import backthrough as bt

READ, AHEAD, COMPONENTS, PIECE = 20, 10, 20, 1000
MODELS = "rnn", "peephole", "gru-cho", "no memory"
WEIGHTS, BATCH, CHECKS = 50_000, 16, 8
RATES = 3e-3, 1e-2, 3e-2
LEAST_SPREAD = 0.003  # Digital silence would otherwise have an unbounded likelihood.


class Predictor(nn.Module):
    """A step reads the last 20 samples and moves on by 10, so that every later sample is predicted once."""

    def __init__(self, name: str, units: int) -> None:
        super().__init__()
        self.layer = nn.Linear(READ, units) if name == "no memory" else bt.nn.Recurrent(name, READ, units)
        self.head = nn.Linear(units, COMPONENTS * (1 + 2 * AHEAD))

    def forward(self, pieces: Tensor) -> Tensor:
        """Give the negative log-likelihood of a sample, in nats, for each of the pieces (B, samples)."""
        x, y = pieces.unfold(1, READ + AHEAD, AHEAD).transpose(0, 1).split([READ, AHEAD], 2)
        h = self.layer(x).tanh() if isinstance(self.layer, nn.Linear) else self.layer(x.contiguous())[0]
        shares, *rest = self.head(h).split([COMPONENTS, COMPONENTS * AHEAD, COMPONENTS * AHEAD], 2)
        mean, log_spread = (each.unflatten(2, (AHEAD, COMPONENTS)) for each in rest)
        log_spread = log_spread.clamp(min=math.log(LEAST_SPREAD))
        z = (y[..., None] - mean) * torch.exp(-log_spread)
        logs = shares.log_softmax(2) - torch.addcmul(log_spread, z, z, value=0.5).sum(2)
        return math.log(2 * math.pi) / 2 - logs.logsumexp(2).mean(0) / AHEAD


def read_pieces(path: Path) -> dict[str, Tensor]:
    """Scale each recording to a mean of 0 and a spread of 1, and cut it into whole pieces."""
    parts: dict[str, list[np.ndarray]] = {}
    with zipfile.ZipFile(path) as archive:
        for row in pd.read_csv(archive.open("index.csv")).itertuples():
            sound = soundfile.read(io.BytesIO(archive.read(row.file)), dtype="float32")[0]
            sound = (sound - sound.mean()) / sound.std()
            parts.setdefault(row.split, []).append(sound[: len(sound) // PIECE * PIECE].reshape(-1, PIECE))
    return {name: torch.from_numpy(np.concatenate(pieces)) for name, pieces in parts.items()}


def units_for(name: str) -> int:
    def count(units: int) -> int:
        with torch.device("meta"):
            return sum(weight.numel() for weight in Predictor(name, units).parameters())

    return min(range(40, 130), key=lambda units: abs(count(units) - WEIGHTS))


@torch.no_grad()
def score(model: Predictor, pieces: Tensor) -> float:
    return torch.cat([model(batch) for batch in pieces.split(BATCH)]).mean().item()


def fit(
    name: str, units: int, rate: float, seed: int, updates: int, data: dict[str, Tensor], checks: int
) -> tuple[Predictor, pd.DataFrame]:
    """Train with Adam on one cycle. For one seed, every model sees the same batches."""
    torch.manual_seed(seed)
    model, stream = Predictor(name, units), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, rate, updates, pct_start=0.15, cycle_momentum=False
    )
    model(data["train"][:BATCH]).mean().backward()  # The kernels are compiled off the clock.
    curve, seconds = [], 0.0
    for update in range(1, updates + 1):
        started = time.process_time()
        optimizer.zero_grad()
        model(data["train"][torch.randint(len(data["train"]), (BATCH,), generator=stream)]).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        seconds += time.process_time() - started
        if update * checks % updates < checks:
            curve.append((update, seconds, score(model, data["validation"])))
    return model, pd.DataFrame(curve, columns=["update", "seconds", "nll"])


def main() -> None:
    parser = study_parser(__doc__, "speech.png")
    parser.add_argument("archive", type=Path)
    parser.add_argument("--updates", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    data = read_pieces(options.archive)
    print({name: len(pieces) for name, pieces in data.items()}, "pieces")

    with panels(options.figure, 2, sharey=True) as axes:
        for name in MODELS:
            units = units_for(name)
            trials = {
                r: fit(name, units, r, 0, options.updates // 5, data, 1)[1]["nll"].item() for r in RATES
            }
            rate = pd.Series(trials).idxmin()
            fits = [
                fit(name, units, rate, seed, options.updates, data, CHECKS) for seed in range(options.seeds)
            ]
            tests = [round(score(model, data["test"]), 3) for model, _ in fits]
            curve = pd.concat(curve for _, curve in fits).groupby("update", as_index=False).mean()
            print(f"{name}: {units} units, rate {rate:g}, test NLL {np.mean(tests):.3f}, by seed {tests}")
            print("  Validation NLL by rate, in short fits:", {r: round(nll, 3) for r, nll in trials.items()})
            print(curve.round(3).T.to_string(header=False), flush=True)
            for axis, column in zip(axes, ("update", "seconds"), strict=True):
                axis.plot(curve[column], curve["nll"], color=COLOURS.get(name, BASELINE), label=name)
        axes[0].set(xlabel="Updates", ylabel="Validation NLL (nats a sample)")
        axes[1].set(xlabel="Training time on one core (s)")
        axes[0].legend()


if __name__ == "__main__":
    main()
