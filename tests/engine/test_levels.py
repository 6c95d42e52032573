import pytest

from backthrough.engine.layout import Levels
from backthrough.errors import InputError

SOUND = {"bounds": [0, 1, 2], "counts": [0, 1], "children": [0], "inputs": [0, -1], "input_rows": 1}


@pytest.mark.parametrize(
    "change",
    [
        {"children": [1]},
        {"children": [-1]},
        {"children": []},
        {"counts": [1]},
        {"counts": [1, 0]},
        {"counts": [-1, 2]},
        {"inputs": [1, 0]},
        {"inputs": [-2, 0]},
        {"bounds": [0, 2]},
        {"bounds": [0, 1]},
        {"bounds": [0, 3, 2]},
    ],
)
def test_numbers_that_would_lead_a_kernel_astray_are_refused(change):
    assert Levels.checked(**SOUND).nodes == 2
    with pytest.raises(InputError):
        Levels.checked(**SOUND | change)
