import json
from dataclasses import dataclass
from datetime import date, timedelta

import numpy as np
import pytest

from backthrough import InputError
from backthrough.cli import main
from backthrough.settings import Execution, PredictOptions, settings_class
from backthrough.settings.options import Options, declarations, option

JOB = {"target": "level", "lookback": 24, "lead": 1}


def series(**options):
    return settings_class("series").from_dict(JOB | options)


def test_the_ways_of_typing_one_thing_give_equal_settings():
    typed = series(cells="GRU, lstm,", target="a,b", lookback="24", lead="1,2", epochs="3", clip=2)
    coded = series(
        cells=["gru", "lstm"], target=["a,b"], lookback=24, lead=range(1, 3), epochs=np.int64(3), clip=2.0
    )
    assert typed == coded
    assert (typed.cells, typed.target, typed.lead) == (("gru", "lstm"), ("a,b",), ("1", "2"))


def test_dates_and_durations_become_text():
    settings = series(test_from=date(2024, 3, 1), lookback=timedelta(hours=2))
    assert (settings.test_from, settings.lookback) == ("2024-03-01", "7200s")


def test_settings_survive_json():
    settings = series(inputs=["a"], init="chrono", hidden=5)
    assert type(settings).from_dict(json.loads(json.dumps(settings.to_dict()))) == settings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epoch": 3}, "no option 'epoch'. Did you mean 'epochs'"),
        ({"seeds": 0}, "--seeds must be at least 1"),
        ({"seeds": 10**9}, "--seeds must be at most 1,000"),
        ({"seeds": 2.5}, "--seeds must be a whole number"),
        ({"seeds": True}, "--seeds must be a whole number"),
        ({"seeds": None}, "--seeds must be a whole number"),
        ({"clip": float("nan")}, "--clip must be a number"),
        ({"learning_rate": 0}, "--learning-rate must be above 0"),
        ({"recurrent_dropout": 1}, "--recurrent-dropout must be at least 0 and below 1"),
        ({"init": "xavier"}, "--init must be one of default, orthogonal"),
        ({"cells": "gru,GRU"}, "names 'gru' twice"),
        ({"cells": "gru,mine.py:GRU"}, "names 'gru' twice"),
        ({"cells": ""}, "at least one cell"),
        ({"hidden": 8, "weights": 100}, "not both"),
    ],
)
def test_refusals_name_the_flag(options, message):
    with pytest.raises(InputError, match=message):
        series(**options)


def test_a_required_setting_is_asked_for():
    with pytest.raises(InputError, match="--target is required"):
        settings_class("series").from_dict({"horizon": 2})


@dataclass(frozen=True, kw_only=True)
class Shares(Options):
    shares: tuple[float, ...] = option((0.5,), "Some shares.", above=0, below=1, commas=True)


def test_a_subclass_inherits_the_help_and_bounds_that_it_leaves_out():
    @dataclass(frozen=True, kw_only=True)
    class Others(Shares):
        shares: tuple[float, ...] = (0.1, 0.9)

    assert declarations(Others)["shares"].details["help"] == "Some shares."
    assert (Others().shares, Others(shares="0.2,0.3").shares) == ((0.1, 0.9), (0.2, 0.3))
    with pytest.raises(InputError, match="--shares must be between 0 and 1, not 90"):
        Others(shares="0.1,90")


def test_one_declaration_gives_the_flag_its_help_and_its_check(monkeypatch, capsys):
    @dataclass(frozen=True, kw_only=True)
    class Extended(settings_class("events"), Shares):
        pass

    monkeypatch.setattr("backthrough.settings.events.EventsSettings", Extended)
    monkeypatch.setenv("COLUMNS", "200")
    assert main(["compare", "events", "--help"]) == 0
    assert "--shares X... Some shares. [default: 0.5]" in " ".join(capsys.readouterr().out.split())
    assert main(["compare", "events", "rolls.json", "--shares", "0.1,2"]) == 2
    assert "--shares must be between 0 and 1, not 2." in capsys.readouterr().err


def test_a_reading_option_that_does_not_apply_is_refused_and_not_stored():
    assert "missing" not in settings_class("events")().to_dict()
    with pytest.raises(InputError, match="no option 'missing'"):
        PredictOptions.from_dict({"missing": "-200"})


def test_jobs_and_a_cluster_exclude_each_other():
    with pytest.raises(InputError, match="not both"):
        Execution(jobs=2, cluster="scheduler")
