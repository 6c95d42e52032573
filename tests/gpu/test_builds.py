"""The benchmark's kernels build for real GPUs."""

import os
import subprocess
import sys
from pathlib import Path

SHARED_BYTES = 48 * 1024  # Every GPU gives a program this much.


def test_every_kernel_builds_within_shared_memory():
    # Triton cannot both interpret and compile in one process.
    script, environment = Path(__file__).parents[2] / "benchmarks/gpu.py", {"TRITON_INTERPRET": "0"}
    table = subprocess.check_output(
        [sys.executable, script, "builds"], env=os.environ | environment, text=True
    )
    print(table)
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("|")][2:]
    assert len(rows) == 20
    assert [row for row in rows if max(map(int, row[-1].split(" / "))) > SHARED_BYTES] == []
