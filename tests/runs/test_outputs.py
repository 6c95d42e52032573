import errno
import os
import shutil
import stat
from pathlib import Path

import pytest

from backthrough import InputError
from backthrough.cli import main
from backthrough.files import read_plain, write_outputs

STORED = Path(__file__).with_name("format-1")


@pytest.mark.parametrize(
    ("task", "arguments", "outputs"),
    [
        ("series", ["predict", "run", "new.csv", "--out", "out.csv"], ["out.csv"]),
        ("text", ["predict", "run", "new.csv", "--out", "out.csv"], ["out.csv", "out-totals.csv"]),
        ("series", ["export", "run", "--out", "out.onnx"], ["out.onnx"]),
        ("series", ["report", "run"], ["run/report.html"]),
    ],
)
def test_a_full_disk_leaves_every_earlier_output(task, arguments, outputs, tmp_path, monkeypatch, capsys):
    def contents():
        return {
            path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.name != ".lock"
        }

    def fail_on_the_last(descriptor):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    if "export" in arguments:
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(shutil.copytree(STORED / task, tmp_path / task))
    for name in outputs:
        Path(name).write_text("earlier")
    before, room = contents(), outputs[1:]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail_on_the_last)
        assert main(arguments) == 2 and "No space left" in capsys.readouterr().err
    assert contents() == before
    assert main(arguments) == 0 and all(Path(name).read_bytes() != b"earlier" for name in outputs)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs POSIX files")
def test_a_private_file_stays_private_and_a_pipe_stays_a_pipe(tmp_path):
    private, pipe = tmp_path / "private.csv", tmp_path / "pipe"
    private.touch(0o600)
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_outputs({private: b"1", pipe: b"2"})
        assert (private.read_bytes(), reader.read()) == (b"1", b"2")
    assert stat.S_IMODE(private.stat().st_mode) == 0o600 and pipe.is_fifo()


def test_a_file_too_large_for_memory_is_not_read(tmp_path, monkeypatch):
    (tmp_path / "large").write_bytes(bytes(100))
    monkeypatch.setattr("backthrough.files.memory_limit", lambda: 100)
    with pytest.raises(InputError, match="too large"):
        read_plain(tmp_path / "large")
