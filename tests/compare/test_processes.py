"""Work that is shared between processes is all done once, and a failure leaves nothing running."""

import multiprocessing
import os
import signal
import sys
import time

import psutil
import pytest

from backthrough import InputError
from backthrough.compare.processes import share

pytestmark = pytest.mark.slow


def test_every_job_is_done_once_and_a_worker_is_used_again():
    def where(job):
        time.sleep(0.01)
        return job, os.getpid()

    first, second = (list(share(range(1, 30), where, where, 1, 1)) for _ in range(2))
    assert sorted(job for job, _ in first) == sorted(job for job, _ in second) == list(range(1, 30))
    assert len({process for _, process in first + second}) == 2


def test_ctrl_c_keeps_what_a_worker_had_finished_and_ends_it(tmp_path):
    def here(job):
        while not (tmp_path / "begun").exists():
            time.sleep(0.01)
        time.sleep(0.2)
        raise KeyboardInterrupt

    def there(job):
        if job == 3:
            (tmp_path / "begun").touch()
            time.sleep(600)
        return os.getpid()

    results = []
    with pytest.raises(KeyboardInterrupt):
        for result in share([1, 2, 3], here, there, 1, 1):
            results.append(result)
    assert len(results) == 1 and not psutil.pid_exists(results[0])


def test_a_worker_that_dies_is_reported_and_replaced():
    with pytest.raises(InputError, match="worker process was killed"):
        list(share([1, 2], abs, os._exit, 1, 1))
    assert sorted(share([-1, -2], abs, abs, 1, 1)) == [1, 2]


def _share_three():
    assert sorted(share([-1, -2, -3], abs, abs, 1, 1)) == [1, 2, 3]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks safely.")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("daemon", [False, True])
def test_a_process_of_the_users_own_shares_its_work_and_ends(daemon):
    _share_three()
    child = multiprocessing.get_context("fork").Process(target=_share_three, daemon=daemon)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform == "win32", reason="There `os.kill` sends no signal.")
def test_a_worker_leaves_ctrl_c_to_the_process_that_started_it(capfd):
    def where(job):
        return os.getpid()

    (worker,) = set(share([1, 2], where, where, 1, 1)) - {os.getpid()}
    os.kill(worker, signal.SIGINT)
    time.sleep(0.3)
    assert worker in set(share([1, 2], where, where, 1, 1)) and not capfd.readouterr().err
