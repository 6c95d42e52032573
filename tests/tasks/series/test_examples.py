import pytest

import backthrough as bt
from backthrough.tasks.series import examples


def test_kept_windows_train_the_models_that_fresh_ones_do(wave, small, finished_run, tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "MOST_BYTES", 0)
    fresh = bt.compare_series(wave, **small, out=tmp_path / "fresh", quiet=True)
    kept = bt.load(finished_run)
    assert fresh.results["models"]["gru"]["test"] == pytest.approx(
        kept.results["models"]["gru"]["test"], rel=1e-4
    )
    forecasts = [run.predict(wave, model="gru").select_dtypes("float").to_numpy() for run in (fresh, kept)]
    assert forecasts[0] == pytest.approx(forecasts[1], rel=1e-4)
