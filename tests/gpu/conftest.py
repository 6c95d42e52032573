"""These tests run the GPU's kernels: on a GPU if there is one, and otherwise in Triton's interpreter.

`make test-gpu` asks for them by setting BACKTHROUGH_TEST_GPU. Without it they are left out.
"""

import os
from unittest.mock import patch

import pytest
import torch

if "BACKTHROUGH_TEST_GPU" not in os.environ:
    collect_ignore_glob = ["test_*.py"]
elif not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is imported.


@pytest.fixture(autouse=True)
def launches(monkeypatch, new_machine):
    """Give each test a new backend and an empty cache, and count the starts of generated kernels."""
    from gpu_checks import INTERPRETED, interpret_libdevice

    from backthrough.engine import backend
    from backthrough.engine.gpu import backend as gpu
    from backthrough.engine.gpu import launch, timing

    if INTERPRETED:
        interpret_libdevice(monkeypatch)
        monkeypatch.setitem(backend._MODULES, "cpu", gpu.__name__)
        monkeypatch.setattr(gpu, "current", lambda: (torch.device("cpu"), "interpreter"))
        monkeypatch.setattr(timing, "seconds", lambda train: 1.0)
    backend.backend_for.cache_clear()
    with patch.object(launch, "launch", side_effect=launch.launch) as calls:
        yield calls
    backend.backend_for.cache_clear()


@pytest.fixture
def no_trial(monkeypatch):
    """Skip the trial where a test makes its own comparison, as each is slow in the interpreter."""
    from gpu_checks import INTERPRETED

    from backthrough.engine.trial.outcomes import Trial

    if INTERPRETED:
        monkeypatch.setattr(Trial, "require", lambda *_: None)
