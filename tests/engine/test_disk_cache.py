import shutil
from unittest.mock import patch

import pytest
import torch
from layer_checks import assert_close

import backthrough as bt
from backthrough.engine import disk_cache
from backthrough.engine.cpu import backend, jit


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Runs a layer as a new process would, checks it, and counts what had to be compiled."""
    monkeypatch.setenv("BACKTHROUGH_CACHE", str(tmp_path / "cache"))

    @torch.no_grad()
    def run(hidden=2):
        layer = bt.nn.Recurrent("rnn", 1, hidden)
        with (
            patch.object(backend, "_kernels", {}),
            patch.object(jit, "assemble", wraps=jit.assemble) as assemble,
        ):
            for x in torch.randn(3, 2, 1), torch.randn(50, 31, 1):
                found = layer(x)
                with bt.reference():
                    assert_close(found, layer(x))
        return assemble.call_count

    return run


def test_a_kernel_is_compiled_once_for_its_widths(compilations):
    assert [compilations(), compilations(), compilations(hidden=3)] == [1, 0, 1]


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:300] + b"\xcc" * 9 + b[309:]]
)
def test_a_damaged_entry_is_compiled_again(compilations, tmp_path, damage):
    compilations()
    (entry,) = (tmp_path / "cache" / "kernels").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [compilations(), compilations()] == [1, 0]


@pytest.mark.parametrize("file", ["ir/derive.py", "tracing/lower.py", "cpu/codegen/step.py", "layout.py"])
def test_an_edit_anywhere_in_the_engine_changes_the_key(file, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "_ENGINE", shutil.copytree(disk_cache._ENGINE, tmp_path / "engine"))
    before = disk_cache._compiler_version.__wrapped__()
    with (tmp_path / "engine" / file).open("r+") as source:
        source.write("#")
    assert disk_cache._compiler_version.__wrapped__() != before


def test_a_cache_that_cannot_be_written_costs_only_the_compilation(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file, which even the superuser cannot write into")
    assert [compilations(), compilations()] == [1, 1]
