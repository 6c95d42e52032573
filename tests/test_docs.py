"""The examples in the README and the manual run, and their links lead somewhere."""

import linecache
import re
import runpy
import shlex
import shutil
from importlib.resources import files
from pathlib import Path

import pytest

import backthrough as bt
from backthrough import cli

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
BRIEFLY = ["--epochs", "1", "--seeds", "1", "--cells", "gru", "--windows", "256"]


def commands(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines() if line]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(params=PAGES, ids=lambda page: page.name)
def page(request):
    return request.param


@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch, request):
    if page.name == "tutorial.md":
        shutil.copy(request.getfixturevalue("data") / "series/jena_raw_2017b.zip", tmp_path / "jena.zip")
    if page.name == "scan.md":
        (tmp_path / "data").symlink_to(request.getfixturevalue("data"))
    shutil.copy(files("backthrough.demo") / "solar.csv.gz", tmp_path)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for language, block in BLOCK.findall(page.read_text("utf-8")):
        if language == "python":
            name = (
                f"<{page.name} {hash(block)}>"  # A loop is compiled from its source, as a notebook keeps it.
            )
            monkeypatch.setitem(
                linecache.cache, name, (len(block), None, block.splitlines(keepends=True), name)
            )
            exec(compile(block, name, "exec"), names)
        elif language == "bash":
            for program, *arguments in commands(block):
                assert program == "backthrough"
                brief = arguments[0] == "compare" and "--epochs" not in arguments
                assert cli.main(arguments + BRIEFLY * brief) == 0


def test_commands_on_large_data_have_real_flags_and_scripts(page):
    for language, block in BLOCK.findall(page.read_text("utf-8")):
        if language == "console":
            typed = re.findall(r"^\$ (.*)", block.replace("\\\n", ""), re.M)
            for program, *arguments in commands("\n".join(typed)):
                if program == "backthrough":
                    cli._app(arguments).parse_args(arguments, print_error=False, exit_on_error=False)
                elif program == "python" and arguments[0].endswith(".py"):
                    assert (ROOT / arguments[0]).is_file()


def test_links_lead_somewhere(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_page_on_extending_names_real_files():
    paths = re.findall(r"`([\w/]+/(?:\w+\.\w+)?)`", (ROOT / "docs/extending.md").read_text("utf-8"))
    real = {
        path for path in paths if any((root / path).exists() for root in (ROOT, ROOT / "src/backthrough"))
    }
    assert len(real) > 20 and [path for path in paths if path not in real and "name" not in path] == []


def test_every_cited_data_file_has_its_source():
    citing = [*PAGES, *ROOT.glob("benchmarks/*.py"), *ROOT.glob("studies/*.py")]
    pattern = re.compile(r"(?:\bdata|BACKTHROUGH_DATA)/\w+/([\w/]+\.[\w.]*\w)")
    cited = {name for file in citing for name in pattern.findall(file.read_text("utf-8"))}
    recipes = runpy.run_path(ROOT / "scripts/prepare_data.py")["RECIPES"]
    sources = (ROOT / "docs/data.md").read_text("utf-8")
    assert "jena_hourly.csv.gz" in cited
    assert [name for name in cited | {path.split("/", 1)[1] for path in recipes} if name not in sources] == []


def test_the_example_cell_is_the_one_in_its_file():
    assert (ROOT / "docs/reset_lstm.py").read_text("utf-8") in (ROOT / "docs/cells.md").read_text("utf-8")


def test_the_public_interface_is_the_one_documented():
    listed = re.findall(r"^\| `bt\.([\w.]+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)
    public = {name for name in bt.__all__ if name not in ("nn", "structure")}
    public |= {f"{part}.{name}" for part in ("nn", "structure") for name in getattr(bt, part).__all__}
    assert set(listed) == public
