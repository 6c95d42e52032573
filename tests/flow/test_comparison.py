"""The watch around a fit, and the charts and advice that come of its record."""

import json
import math
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn

from backthrough.flow import FlowWatch, Probe, advise, section

CHRONO = "--cells gru,lstm --init chrono"


class Fading(nn.Module):
    """Sums its second input, each step back counting `factor` times as much."""

    def __init__(self, factor):
        super().__init__()
        self.layer = nn.RNN(2, 1, bias=False, nonlinearity="relu", batch_first=True).requires_grad_(False)
        self.layer.weight_ih_l0.copy_(torch.tensor([[0.01, 1]]))
        self.layer.weight_hh_l0.fill_(factor)

    def forward(self, x):
        return self.layer(x)[0][:, -1]


def watched(*factors):
    """The record of a fit whose epochs end at these factors, on 40 steps of 15 minutes."""
    model = Fading(factors[0])
    probe = Probe(inputs=(torch.ones(3, 40, 2),), input_names=("weak", "strong"), step=15, unit="min")
    watch = FlowWatch(model, probe)
    for factor in factors[1:]:
        model.layer.weight_hh_l0.fill_(factor)
        watch.after_epoch()
    return json.loads(json.dumps(watch.finish(), allow_nan=False))


def test_the_charts_hold_each_stage_in_the_datas_time():
    charts = {figure.name: figure.data for figure in section({"rnn": watched(0.5, 0.7, 0.9)}).figures}
    for stage, factor in (("untrained", 0.5), ("trained", 0.9)):
        line = charts["flow-by-step"].set_index("stage").loc[stage]
        assert line["step"].max() == 600
        assert_allclose(line["log10"], line["step"] / 15 * math.log10(factor), atol=1e-3)
    assert_allclose(charts["flow-by-epoch"]["log10"], 40 * np.log10([0.5, 0.7, 0.9]), atol=1e-3)
    tiles = charts["flow-by-input"].set_index(["input", "lag"])["log10"]
    assert_allclose(
        [tiles["strong", 0], tiles["weak", 0], tiles["strong", 15]], np.log10([1, 0.01, 0.9]), atol=1e-3
    )


@pytest.mark.parametrize(
    ("factor", "given", "finding", "flags"),
    [
        (1, {}, "^$", []),
        (0.5, {}, "dies beyond 90 min. If older inputs should matter", [CHRONO]),
        (0.5, {"enough": True}, "^$", []),
        (0.5, {"further": ("ridge", 3)}, "dies beyond 90 min. If older inputs should matter", [CHRONO]),
        (0.5, {"further": ("ridge", 20)}, "why it misses the older history that ridge uses. Try", [CHRONO]),
        (0.5, {"needed": 28}, "learns little from the older history that it uses", [CHRONO]),
        (1, {"truncate": 10}, "short of the 585 min", ["--truncate 40"]),
        (0.5, {"diverged": ["gru"], "clip": 0}, "gru", ["--learning-rate", "--clip 1", CHRONO]),
        (1.2, {}, "explodes.*3.2 orders", ["--clip 0.25", "--init orthogonal"]),
    ],
)
def test_the_advice_follows_the_measurements(factor, given, finding, flags):
    advice = " ".join(advise({"rnn": watched(factor)}, best="rnn", **given))
    assert re.search(finding, advice) and re.findall("`(.*?)`", advice) == flags, advice


def test_a_memory_that_holds_is_not_said_to_die():
    assert advise({"rnn": watched(0.5) | {"after": watched(1)["after"]}}, best="rnn") == []


def test_a_cell_that_cannot_be_measured_is_named_and_the_others_are_drawn():
    records = {"broken": watched(math.nan), "dead": watched(0), "lost": None}
    report = section(records)
    assert "broken could not be measured" in report.paragraphs[0] and "not finite" in report.paragraphs[0]
    assert report.figures[0].data[["Cell", "Gradient"]].to_numpy().tolist() == [["dead", "vanishes"]]
    assert advise(records, best="broken") == []


def test_a_dependency_40_steps_back_is_found():
    model = Fading(0)
    model.layer = nn.RNN(3, 41, bias=False, batch_first=True).requires_grad_(False)
    model.layer.weight_hh_l0.copy_(torch.eye(41).roll(1, 0).tril())  # a delay line, fed by the second input
    model.layer.weight_ih_l0.mul_(1e-3)[0, 1] = 0.1
    x = torch.randn(64, 100, 3)
    probe = Probe(
        inputs=(x[:8],),
        loss=lambda output: output[:, -1].sum(),
        input_names=("first", "second", "third"),
    )
    records = {"rnn": FlowWatch(model, probe).finish()}
    (tiles,) = (figure.data for figure in section(records).figures if figure.name == "flow-by-input")
    assert tiles.nlargest(1, "log10")[["input", "lag"]].to_numpy().tolist() == [["second", 40]]
