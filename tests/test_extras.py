"""Advice on installing names a path or a repository, never the package's bare name, which PyPI does not hold."""

import json
import os
import re
import shlex
from importlib import metadata
from pathlib import Path

import pytest

from backthrough.extras import how_to_install

ROOT = Path(__file__).parents[1]


@pytest.fixture
def installed_from(tmp_path, monkeypatch):
    def record(origin):
        if origin:
            (tmp_path / "direct_url.json").write_text(json.dumps(origin))
        monkeypatch.setattr(metadata, "distribution", lambda name: metadata.PathDistribution(tmp_path))

    return record


@pytest.mark.skipif(os.name == "nt", reason="splits the command as a POSIX shell does")
@pytest.mark.parametrize("editable", [False, True])
def test_a_clone_is_named_by_its_path(installed_from, tmp_path, editable):
    clone = tmp_path / "Zoë's $HOME work"
    clone.mkdir()
    installed_from({"url": clone.as_uri(), "dir_info": {"editable": editable}})
    flags = ["--editable"] if editable else []
    assert shlex.split(how_to_install("spss")) == ["pip", "install", *flags, f"{clone}[spss]"]


def test_a_repository_is_named_with_its_commit(installed_from):
    installed_from({"url": "https://example.org/b.git", "vcs_info": {"vcs": "git", "commit_id": "abc123"}})
    assert shlex.split(how_to_install("hub"))[2:] == [
        "backthrough[hub] @ git+https://example.org/b.git@abc123"
    ]


@pytest.mark.parametrize("origin", [None, {"url": "file:///deleted/since", "dir_info": {}}])
def test_without_a_known_origin_the_advice_is_a_clone(installed_from, origin):
    installed_from(origin)
    assert how_to_install("export") == 'pip install ".[export]" in a clone of Backthrough'


def test_no_message_or_page_names_the_package_for_pip_to_look_up():
    files = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("src/**/*.py")]
    bare = re.compile(r"backthrough\[[^]]*\](?! @)|pip install\W+backthrough(?![\[\w])")
    assert [file for file in files if bare.search(file.read_text(encoding="utf-8"))] == []
