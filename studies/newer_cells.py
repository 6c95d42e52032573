"""Six newer cells beside the three classic ones, at equal weights, on weather, music and the adding problem.

    python studies/newer_cells.py data/series/jena_hourly.csv.gz data/events/jsb_chorales.json.gz

Sources: the weather station of the Max Planck Institute for Biogeochemistry, Jena; the JSB Chorales of
Boulanger-Lewandowski et al. (2012). The adding problem is generated, as in adding.py.
"""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from adding import cases
from jena_windows import load_windows
from plotting import COLOURS, panels, study_parser
from torch import Tensor, nn

import backthrough as bt

CLASSIC = ("rnn", "lstm", "gru")
CELLS = (*CLASSIC, "mingru", "lru", "slstm", "mlstm", "mamba", "deltanet")
PEAK_RATE = 0.01

Batch = tuple[Tensor, Tensor]
Result = tuple[pd.DataFrame, pd.DataFrame]  # a row for each cell, and the gradient of the loss by lag


@dataclass(frozen=True)
class Problem:
    """Predict one number from a sequence."""

    draw: Callable[[torch.Generator], Batch]
    error: Callable[[nn.Module], float]  # on test cases
    probe: Batch  # held-out cases for the gradient
    weights: int
    updates: int


class Regressor(nn.Module):
    def __init__(self, cell: str, inputs: int, units: int) -> None:
        super().__init__()
        self.layer = bt.nn.Recurrent(cell, inputs, units, batch_first=True)
        self.head = nn.Linear(units, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layer(x)[0][:, -1])[:, 0]

    def count_weights(self) -> int:
        return sum(weight.numel() for weight in self.parameters())


def jena(path: Path) -> Problem:
    data = load_windows(path, lookback=120, lead=12)

    def draw(stream: torch.Generator) -> Batch:
        rows = data.training[torch.randint(len(data.training), (64,), generator=stream)]
        return data.inputs[rows], data.targets[rows]

    rows = data.validation[:: len(data.validation) // 8]
    probe = data.inputs[rows], data.targets[rows]
    return Problem(draw, lambda model: data.mae(model, data.test), probe, weights=4000, updates=400)


def adding(steps: int = 200) -> Problem:
    x, y = cases(1000, steps, torch.Generator().manual_seed(1000))

    @torch.no_grad()
    def error(model: nn.Module) -> float:
        return float(nn.functional.mse_loss(model(x), y))

    return Problem(lambda stream: cases(32, steps, stream), error, (x[:8], y[:8]), weights=1000, updates=600)


def train(problem: Problem, cell: str, units: int, seed: int) -> tuple[Regressor, float]:
    """Train from the cell's own initial weights, and count the processor's seconds after compiling."""
    torch.manual_seed(seed)
    model, stream = Regressor(cell, problem.probe[0].shape[-1], units), torch.Generator().manual_seed(seed)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_RATE, total_steps=problem.updates)
    model(problem.probe[0]).sum().backward()
    start = time.process_time()
    for _ in range(problem.updates):
        x, y = problem.draw(stream)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    return model, time.process_time() - start


def solve(problem: Problem, seeds: int) -> Result:
    """Fit every cell. The gradient is that of the first seed."""
    (x, y), rows, curves = problem.probe, {}, []
    for cell in CELLS:
        counts = {units: Regressor(cell, x.shape[-1], units).count_weights() for units in range(1, 200)}
        units = min(counts, key=lambda units: abs(counts[units] - problem.weights))
        models, seconds = zip(*(train(problem, cell, units, seed) for seed in range(seeds)), strict=True)
        errors = pd.Series(map(problem.error, models))
        with warnings.catch_warnings(action="ignore"):  # Only `state` is an estimate, and it is not drawn.
            flow = bt.gradient_flow(models[0], x, loss=lambda output: nn.functional.mse_loss(output, y))
        curves.append(flow.to_frame().query("measure == 'loss'").assign(model=cell))
        rows[cell] = {
            "hidden": units,
            "weights": counts[units],
            "seconds": sum(seconds) / seeds,
            **errors.agg(["mean", "min", "max"]),
            "reach": flow.summary()["reach"].item(),
        }
    return pd.DataFrame(rows).T, pd.concat(curves).rename(columns={"step": "lag"})


def chorales(path: Path, out: Path) -> Result:
    budget = {"weights": 20_000, "epochs": 30, "dropout": 0.2, "seeds": 3, "threads": 1}
    run = bt.compare_events(path, cells=CELLS, refit=False, out=out, quiet=True, **budget)
    print(run.verdict)
    table = (
        pd.DataFrame(run.results["models"]).T.drop("blend").reindex(columns=["hidden", "weights", "interval"])
    )
    table["nll"] = run.scores["nll"]
    table["reach"] = pd.read_csv(run.path / "figures/flow-summary.csv", index_col="Cell")["Reach (frames)"]
    return table, pd.read_csv(run.path / "figures/flow-of-loss.csv")


def main() -> None:
    parser = study_parser(__doc__, "newer-cells.png")
    parser.add_argument("jena", type=Path)
    parser.add_argument("chorales", type=Path)
    parser.add_argument("--seeds", type=int, default=2, help="on Jena and the adding problem")
    parser.add_argument("--out", type=Path, default=Path("runs/newer-cells"))
    options = parser.parse_args()
    torch.set_num_threads(1)

    parts = {
        ("Chorales", "frames"): lambda: chorales(options.chorales, options.out),
        ("Jena", "h"): lambda: solve(jena(options.jena), options.seeds),
        ("Adding", "steps"): lambda: solve(adding(), options.seeds),
    }
    with panels(options.figure, len(parts), sharey=True) as axes:
        for axis, ((title, unit), measure) in zip(axes, parts.items(), strict=True):
            table, curves = measure()
            print(title, table.round(4).to_string(), sep="\n", flush=True)
            for cell in CELLS:
                curve = curves[curves["model"] == cell]
                style = {"color": COLOURS[cell], "ls": "--" if cell in CLASSIC else "-", "lw": 1.2}
                axis.plot(curve["lag"], curve["log10"] - curve["log10"].max(), label=cell, **style)
            axis.set(title=title, xlabel=f"Lag ({unit})", ylim=(-8, 0.3))
        axes[0].set_ylabel("log10 of the loss's gradient, over its peak")
        axes[-1].legend(loc="center left", bbox_to_anchor=(1, 0.5))


if __name__ == "__main__":
    main()
