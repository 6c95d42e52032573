import logging
import os
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
from samples import compare_sample, kind_of

import backthrough as bt
from backthrough.compare import dispatch
from backthrough.compare.fitter import Fitter
from backthrough.compare.progress import Progress

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def options(small, own_cells):
    """Dropout draws random numbers, a search comes first, and the user's cell must travel to the workers."""
    return small | {"cells": f"gru,{own_cells}:Leaky", "seeds": 3, "dropout": 0.1, "tune": 2}


@pytest.fixture(scope="module")
def local(wave, options, numbers, tmp_path_factory):
    return numbers(bt.compare_series(wave, **options, out=tmp_path_factory.mktemp("local")).path)


def test_two_jobs_agree_with_one(wave, options, local, numbers, tmp_path, monkeypatch):
    here, fit = [], Fitter.fit
    monkeypatch.setattr(Fitter, "fit", lambda fitter, key, *more: here.append(key) or fit(fitter, key, *more))
    run = bt.compare_series(wave, **options, jobs=2, out=tmp_path)
    assert (
        0 < sum(key.seed is not None for key in here) < sum(key[2] is not None for key in run.results["fits"])
    )
    assert len(run.results["refits"]) > 1 and numbers(run.path) == local


def test_every_task_survives_being_packed_for_a_worker(sample_run, numbers, tmp_path, monkeypatch):
    def last_first(fitter, keys, jobs, threads, here):
        parcel = dispatch._pack(fitter)
        return (dispatch._fit(parcel, key, threads) for key in reversed(keys))

    monkeypatch.setattr(dispatch, "_in_processes", last_first)
    assert numbers(compare_sample(kind_of(sample_run), tmp_path, jobs=2).path) == numbers(sample_run.path)


def test_a_cluster_agrees_with_no_shared_disk_though_a_worker_is_killed(
    wave, options, local, numbers, processes, tmp_path, monkeypatch
):
    dask, distributed = pytest.importorskip("dask"), pytest.importorskip("distributed")
    killed, data, pack = [], shutil.copy(wave, tmp_path), dispatch._pack
    monkeypatch.setattr(dispatch, "_pack", lambda fitter: Path(data).unlink(missing_ok=True) or pack(fitter))

    def kill_a_busy_worker(progress, fit):
        busy = [name for name, tasks in client.processing().items() if tasks]
        if fit.kind == "baseline" and busy and not killed:
            killed.append(busy[0])
            os.kill(process_ids[busy[0]], signal.SIGKILL)

    monkeypatch.setattr(Progress, "finished", kill_a_busy_worker)
    monkeypatch.setattr(Progress, "batch", lambda *_: pytest.fail("a fit ran in the calling process"))
    with (
        dask.config.set({"distributed.worker.multiprocessing-method": "forkserver"}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            silence_logs=logging.CRITICAL,
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        process_ids = client.run(os.getpid)
        run = bt.compare_series(data, **options, cluster=cluster.scheduler_address, out=tmp_path)
        assert killed and killed[0] not in client.nthreads()

        monkeypatch.setattr("backthrough.compare.dispatch.__version__", "99")
        with pytest.raises(bt.InputError, match="Install version 99"):
            bt.compare_series(wave, **options, cluster=cluster.scheduler_address, out=tmp_path / "other")
    assert numbers(run.path) == local


class Where:
    """Each of its fits takes a while, and says where it was made."""

    def __init__(self):
        self.cells = {}

    def fit(self, job, threads):
        time.sleep(0.05)
        return sys.modules["distributed"].get_worker().address


@pytest.fixture
def cluster():
    local = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.CRITICAL}
    local["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}
    with pytest.importorskip("distributed").LocalCluster(
        n_workers=3, threads_per_worker=8, processes=False, protocol="tcp://", **local
    ) as cluster:
        yield cluster


def test_workers_with_several_threads_share_the_fits(cluster):
    places = [*dispatch._on_cluster(Where(), range(6), cluster.scheduler_address, 1, print)]
    assert len(places) == 6 and len(set(places)) == 3


def test_a_worker_of_another_version_gets_no_fit_though_it_joins_late(cluster, monkeypatch):
    monkeypatch.setattr(dispatch, "__version__", "99")
    with pytest.raises(bt.InputError, match="Install version 99"):
        next(dispatch._on_cluster(Where(), range(2), cluster.scheduler_address, 1, print))


@pytest.mark.slow
def test_a_lost_scheduler_is_reported(cluster, monkeypatch):
    monkeypatch.setattr(dispatch, "CONNECT_SECONDS", 1)
    fits = dispatch._on_cluster(Where(), range(9), cluster.scheduler_address, 1, print)
    next(fits)
    cluster.close()
    with pytest.raises(bt.InputError, match="lost its scheduler"):
        list(fits)


def test_a_cluster_that_does_not_answer_is_refused(wave, small, tmp_path, monkeypatch):
    pytest.importorskip("distributed")
    monkeypatch.setattr("backthrough.compare.dispatch.CONNECT_SECONDS", 0.1)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(bt.InputError, match="No Dask scheduler answers"):
            bt.compare_series(wave, **small, cluster=address, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
