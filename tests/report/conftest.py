import numpy as np
import pandas as pd
import pytest

from backthrough.figures import Bars, Heatmap, Intervals, Lines, Passages, Points, Section, Table
from backthrough.report import write_report
from backthrough.stats import Contender, Metric, Subject, describe, judge, score_losses

MAE = Metric("mae", "MAE", "°C")
MARKUP = "</script><script>window.ran = 1</script><b>x</b>"


def every_kind_of_figure(rng):
    names = ["joy", "anger", "a category with a name that goes on for rather too long", MARKUP, "=1+1"]
    grid = pd.MultiIndex.from_product([["gru", "lstm"], names], names=["model", "category"]).to_frame(
        index=False
    )
    grid = grid.assign(share=rng.random(10), value=[np.nan, *rng.normal(size=9)], stratum=list("ababababab"))
    grid = grid.assign(low=grid.value - 0.5, high=grid.value + 0.5)
    hours = pd.DataFrame({"time": pd.date_range("2024-03-30", periods=72, freq="h", tz="Europe/Berlin")})
    wave = np.sin(np.arange(72) / 4)
    wave[30:34] = np.nan
    curves = pd.concat(
        hours.assign(model=model, stage=stage, y=wave + at, low=wave + at - 0.3, high=wave + at + 0.3)
        for at, (model, stage) in enumerate([("gru", "after"), ("gru", "before"), ("rnn", "after")])
    )
    words = pd.DataFrame(
        {"passage": 0, "heading": MARKUP, "word": ["so", "Größe", MARKUP], "weight": [0, 1, -0.5]}
    )
    bounds = {"low": "low", "high": "high"}
    return [
        Lines(name="lines", title="Lines", data=curves, x="time", y="y", by="model", dash="stage", **bounds),
        Lines(
            name="panels",
            title="Panels",
            data=curves,
            x="time",
            y="y",
            panel="model",
            dash="stage",
            reference=0,
        ),
        Points(
            name="points",
            title=MARKUP,
            data=grid,
            x="share",
            y="value",
            by="model",
            label="category",
            **bounds,
        ),
        Bars(
            name="bars",
            title="Bars",
            folded=True,
            data=grid,
            x="category",
            y="share",
            by="model",
            y_title=MARKUP,
        ),
        Intervals(name="intervals", title="Intervals", data=grid, x="value", y="category", by="model"),
        Heatmap(
            name="tiles", title="Tiles", data=grid, x="model", y="category", value="value", digits=2, centre=0
        ),
        Heatmap(
            name="maps", title="Maps", data=grid, x="stratum", y="category", value="share", panel="model"
        ),
        Table(name="table", title="Table", note=MARKUP, data=grid),
        Table(
            name="private",
            title="Private",
            data=pd.DataFrame({"text": ["what a client wrote"]}),
            file_only=True,
        ),
        Table(name="nothing", title="Nothing", data=grid.head(0)),
        Passages(name="passages", title="Passages", data=words),
    ]


@pytest.fixture(scope="session")
def sample_report(tmp_path_factory):
    """A report with every kind of figure, and with markup wherever a user's words can go."""
    rng = np.random.default_rng(0)
    levels = {"rnn": 1.95, "lstm": 1.85, "gru": 1.84, "ridge": 2.06, "persistence": 4.2}
    contenders = [
        Contender(
            name=name,
            kind="cell" if at < 3 else "baseline",
            validation=level,
            scores=[score_losses(level + rng.normal(0, 0.05, 20)) for _ in range(3 if at < 3 else 1)],
        )
        for at, (name, level) in enumerate(levels.items())
    ]
    epochs = pd.MultiIndex.from_product(
        [list(levels)[:3], range(3), range(1, 9)], names=["model", "seed", "epoch"]
    )
    history = (
        epochs.to_frame(index=False).eval("train = 1 / epoch + seed / 50").eval("stopping = 1.8 + train")
    )
    history["kept"] = history["epoch"] == 8
    history["typical"] = history["seed"] == 1
    verdict = judge(contenders, MAE)
    return write_report(
        tmp_path_factory.mktemp("report"),
        title=MARKUP,
        subtitle="weather.csv",
        verdict=verdict,
        subject=Subject(),
        sentences=describe(verdict, Subject())[0],
        metrics=[MAE],
        models={
            each.name: {
                "kind": each.kind,
                "test": {"mae": each.validation},
                "validation": {"mae": each.validation},
            }
            for each in contenders
        },
        history=history,
        advice=["Try `--lookback 30h`.", MARKUP],
        sections=[Section(title="Every kind", paragraphs=[MARKUP], figures=every_kind_of_figure(rng))],
        methods="Three cells were trained.",
    )
