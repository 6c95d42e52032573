import pytest

from backthrough.loops import costs


@pytest.fixture(autouse=True)
def any_gain(request, monkeypatch):
    """The tests' loops are too small to gain from kernels, and must reach them all the same."""
    if "costs" not in request.node.name:
        monkeypatch.setattr(costs, "steps_to_gain", lambda steps: 0)
