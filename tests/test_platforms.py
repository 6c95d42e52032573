"""The lists that the other platforms' targets read are kept in step with the code."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("test", (ROOT / "tests/arm.txt").read_text(encoding="utf-8").split())
def test_each_test_chosen_for_emulation_exists(test):
    file, name = re.match(r"(.+)::(\w+)", test).groups()
    assert f"def {name}(" in (ROOT / file).read_text(encoding="utf-8")


def test_every_library_that_users_install_has_a_lower_bound():
    lowest = runpy.run_path(ROOT / "scripts/lowest_versions.py")["lowest_versions"]()
    assert {"torch", "pandas", "dask", "huggingface_hub"} <= set(lowest)
