"""Run folders that are changed on purpose, with their checksums made right again."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import compare_sample, kind_of, other_trees

import backthrough as bt
from backthrough.cli import main
from backthrough.tasks.shared.words.growth import check_tokenizer

PLANTED = "from pathlib import Path\nPath(__file__).with_name('ran').touch()\n"
ZONE = "dateutil/{outside}/mine.csv"

watchers = []
sys.addaudithook(lambda event, details: [watch(event, details) for watch in watchers])


class Visit:
    """A copy of a stored run, beside a folder of the user's own files."""

    def __init__(self, task, root, source=None):
        self.task, self.root = task, root
        stored = min(Path(__file__).parent.glob(f"format-*/{task}"))
        self.run = shutil.copytree(source or stored / "run", root / "run")
        (self.data,) = stored.glob("new.*")
        self.outside = root / "outside"
        self.outside.mkdir()
        (self.outside / "cell.py").write_text(PLANTED)
        (self.outside / "mine.csv").write_text("a,b\n1,2\n")
        self.before = self.own_files()

    def own_files(self):
        return {path.name: path.read_bytes() for path in self.outside.iterdir()}

    @contextlib.contextmanager
    def editing(self, name):
        path = self.run / name
        document = json.loads(path.read_bytes())
        sealed = document.pop("sha256", None)
        yield document
        if sealed:
            document["sha256"] = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
        path.write_text(json.dumps(document))

    def commands(self, model):
        yield ["predict", self.run, self.data, "--out", self.run / "new.csv"]
        yield ["predict", self.run, self.data, "--out", self.run / "new.csv", "--model", model]
        if self.task in ("events", "logs"):
            yield [
                "sample",
                self.run,
                self.data,
                "--out",
                self.run / "new.csv",
                "--model",
                model,
                "--steps",
                3,
            ]
        yield ["export", self.run]
        yield ["report", self.run]

    @contextlib.contextmanager
    def confined(self):
        """Fail if code is run, a socket is used, the user's files are reached, or memory is wasted."""
        seen = []

        def watch(event, details):
            reaches = event == "open" or event.startswith(("os.", "shutil."))
            if reaches and any("outside" in str(each) for each in details[:2]):
                seen.append((event, details))
            if event in ("socket.connect", "socket.getaddrinfo") or (
                event == "import" and "outside" in details[0]
            ):
                seen.append((event, details))

        watchers.append(watch)
        done, sizes = threading.Event(), [psutil.Process().memory_info().rss]

        def weigh():
            while not done.wait(0.02):
                sizes.append(psutil.Process().memory_info().rss)

        threading.Thread(target=weigh).start()
        try:
            yield
        finally:
            done.set()
            watchers.remove(watch)
        assert not seen and self.own_files() == self.before
        assert sorted(path.name for path in self.root.iterdir()) == ["outside", "run"]
        assert max(sizes) - sizes[0] < 400e6


def command(*arguments):
    return main([str(each) for each in arguments])


def places(value):
    """Every container in a document with each of its keys, but only the ends of a long list."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else sorted({0, len(value) - 1}) if value else ():
            yield value, key
            yield from places(value[key])


VALUES = [
    *(None, True, -1, 0, 1, 1.5, 4096, 10**9, 2**62, 10**30, float("nan"), [], {}, [10**9], ["x"]),
    *("", "cell", "blend", "baseline", "lstm", "outside.cell", "\x1b[2J", ZONE),
    *("{outside}/cell.py:X", "../outside/cell.py:X", "../../outside/mine", "{outside}/mine", "{outside}"),
]
SHAPES = [(), (0,), (3,), (0, 10**9), (2, 20_000, 1, 1, 1), (2, 20_000, 1, 1, 1, 1)]


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("BACKTHROUGH_EXAMPLES", 15)))
@given(rng=st.randoms(use_true_random=True))
def test_each_command_works_or_refuses_whatever_is_stored(sample_run, tmp_path_factory, rng):
    change_and_use(sample_run, tmp_path_factory, rng)


@pytest.fixture(scope="module")
def other_trees_run(tmp_path_factory):
    options = other_trees(tmp_path_factory.mktemp("vectors"))
    return compare_sample("trees", tmp_path_factory.mktemp("trees"), **options), options


@pytest.mark.slow
@settings(max_examples=int(os.environ.get("BACKTHROUGH_EXAMPLES", 15)))
@given(rng=st.randoms(use_true_random=True))
def test_the_same_for_a_regression_on_trees_with_folds_and_vectors(other_trees_run, tmp_path_factory, rng):
    change_and_use(other_trees_run[0], tmp_path_factory, rng, **other_trees_run[1])


def change_and_use(sample_run, tmp_path_factory, rng, **options):
    task = kind_of(sample_run)
    current = bool(options) or rng.random() < 0.7  # The others are in format 1.
    visit = Visit(task, tmp_path_factory.mktemp("visit"), sample_run.path if current else None)
    fits = json.loads((visit.run / "results.json").read_text("utf-8"))["fits"]
    model, fold, seed = rng.choice([fit for fit in fits if fit[1] == fits[-1][1]])
    fit = f"models/{model}.fold{fold}{'' if seed is None else f'.seed{seed}'}.json"
    refits = [
        path.relative_to(visit.run).as_posix()
        for path in sorted(visit.run.glob(f"models/*.fold{fold + 1}*.json"))
    ]
    refits += ["refit.json"] if refits else []
    name = rng.choice(
        ["settings.json", "results.json", "preparation.json", "figures/index.json", fit, *refits]
    )
    with visit.editing(name) as document:
        path = (visit.run / name).with_suffix(".safetensors")
        arrays = safetensors.numpy.load_file(path) if path.exists() else {}
        if arrays and rng.random() < 0.3:
            arrays[rng.choice(sorted(arrays))] = np.ones(rng.choice(SHAPES), rng.choice(["f4", "i8"]))
            path.write_bytes(safetensors.numpy.save(arrays))
            document["arrays_sha256"] = hashlib.sha256(path.read_bytes()).hexdigest()
        else:
            holder, key = rng.choice(list(places(document)))
            value = rng.choice(VALUES)
            holder[key] = value.format(outside=visit.outside) if isinstance(value, str) else value
    with visit.confined():
        for arguments in visit.commands(model):
            if (arguments[0] == "report") == (name == "figures/index.json") or name == "results.json":
                with contextlib.redirect_stderr(io.StringIO()) as complaint:
                    assert command(*arguments) in (0, 2)
                assert "out of memory" not in complaint.getvalue()
        if current and name != "figures/index.json":
            if name == fit:  # The comparison then resumes, and draws its report from the stored fits.
                (visit.run / "results.json").unlink()
            with contextlib.suppress(bt.InputError):
                compare_sample(task, visit.run, **options)
    shutil.rmtree(visit.root)


def test_a_fit_that_is_named_as_a_file_of_code_is_not_run(tmp_path, monkeypatch):
    visit, name = Visit("series", tmp_path), "outside/cell.py:X"
    monkeypatch.chdir(tmp_path)
    if os.name != "nt":
        (visit.run / "models" / "outside").mkdir()
        for path in visit.run.glob("models/gru.*"):
            shutil.copy(path, path.with_name("outside") / path.name.replace("gru", "cell.py:X"))
    with visit.editing("results.json") as results:
        results["fits"].append([name, 0, 0])
        results["best"] = name
    with visit.confined(), pytest.raises(bt.InputError, match=r"results\.json is damaged"):
        bt.load(visit.run).predict(visit.data)


@pytest.mark.parametrize(
    ("task", "name", "keys", "value", "message"),
    [
        ("series", "models/gru.fold0.seed0.json", ["hidden"], 10**5, "do not fit"),
        ("series", "settings.json", ["settings", "layers"], 32, "do not fit"),
        ("text", "settings.json", ["settings", "embedding"], 10**9, "do not fit"),
        ("text", "preparation.json", ["values", "learned"], 10**10, "do not fit"),
        ("trees", "settings.json", ["settings", "embedding"], 10**9, "do not fit"),
        ("sequences", "preparation.json", ["values", "inputs"], ["x"], "shape"),
        ("sequences", "preparation.json", ["values", "classes"], [*"abcd"], "do not fit"),
        ("sequences", "settings.json", ["settings", "rate"], 10**9, "at most 192,000"),
        ("trees", "preparation.json", ["values", "arity"], 10**9, "damaged"),
        ("series", "preparation.json", ["values", "layout", "leads"], [1, 10**9], "too far ahead"),
        ("series", "preparation.json", ["values", "layout", "leads"], [*range(1, 9999)], "shape"),
        ("series", "preparation.json", ["values", "recipe", "grid", "decimals"], 10**10, "decimals"),
        ("series", "preparation.json", ["values", "recipe", "timezone"], ZONE, "damaged"),
    ],
)
def test_a_stored_size_or_path_is_refused_before_it_is_used(task, name, keys, value, message, tmp_path):
    visit = Visit(task, tmp_path)
    with visit.editing(name) as holder:
        for key in keys[:-1]:
            holder = holder[key]
        holder[keys[-1]] = value.format(outside=visit.outside) if isinstance(value, str) else value
    with visit.confined(), pytest.raises(bt.InputError, match=message):
        bt.load(visit.run).predict(visit.data, model="gru")


def test_the_source_of_word_vectors_is_not_opened_again(tmp_path):
    visit = Visit("text", tmp_path)
    expected = bt.load(visit.run).predict(visit.data, model="gru")
    with visit.editing("settings.json") as document:
        document["settings"]["vectors"] = str(visit.outside)
    with visit.confined():
        pd.testing.assert_frame_equal(bt.load(visit.run).predict(visit.data, model="gru"), expected)


def test_the_file_that_a_run_was_tested_on_is_not_opened_again(tmp_path):
    visit = Visit("sequences", tmp_path)
    with visit.editing("settings.json") as document:
        document["settings"] |= {"test": str(visit.outside / "mine.csv"), "split_column": None}
    with visit.confined():
        assert len(bt.load(visit.run).predict(visit.data)) == 2
    with visit.editing("settings.json") as document:
        document["settings"] |= {"files": str(visit.outside / "mine.csv"), "id": []}
    with visit.confined():
        assert len(bt.load(visit.run).predict(visit.data)) == 1


def test_a_tokenizer_that_doubles_a_text_again_and_again_is_refused():
    def tokenizer(content):
        step = {"type": "Replace", "pattern": {"String": "a"}, "content": content}
        return json.dumps({"normalizer": {"type": "Sequence", "normalizers": [step] * 40}})

    check_tokenizer(tokenizer("b"))
    with pytest.raises(bt.InputError, match="times as long"):
        check_tokenizer(tokenizer("aa"))


@pytest.mark.parametrize(("key", "value"), [("name", "../../outside/mine"), ("digits", 10**9)])
def test_a_figure_names_no_other_file_and_no_endless_number(key, value, tmp_path):
    visit = Visit("series", tmp_path)
    with visit.editing("figures/index.json") as index:
        index["sections"][0]["figures"][1][key] = value
    with visit.confined():
        assert command("report", visit.run) == 2


def test_a_heat_map_of_few_rows_and_many_tiles_is_not_drawn(tmp_path):
    from backthrough.figures import Heatmap, Page, Section, save_page

    visit, data = Visit("series", tmp_path), pd.DataFrame({"n": np.arange(50_000)})
    section = Section(
        title="", figures=[Heatmap(name="map", title="", data=data.assign(m=data.n), x="n", y="m", value="n")]
    )
    save_page(Page(title="", subtitle="", verdict=[""], models={}, sections=[section], methods=""), visit.run)
    with visit.confined():
        assert command("report", visit.run) == 0
    assert "too many tiles" in (visit.run / "report.html").read_text("utf-8")


def link(path, target):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    path.parent.mkdir(exist_ok=True)
    try:
        path.symlink_to(target, target.is_dir())
    except OSError:
        pytest.skip("needs the right to make links")
    if not path.is_symlink():
        pytest.skip("needs links")


@pytest.mark.parametrize(
    "name",
    [
        *("figures", "export", "models", "report.html", ".lock", "settings.json", "results.json"),
        *("figures/scores.csv", "export/gru.onnx", "models/gru.fold0.seed0.safetensors"),
    ],
)
def test_no_command_follows_a_link(name, tmp_path, capsys):
    visit = Visit("series", tmp_path)
    link(visit.run / name, visit.outside / "mine.csv" if "." in name else visit.outside)
    for arguments in visit.commands("gru"):
        assert command(*arguments) == 2 and "is a link" in capsys.readouterr().err
    for overwrite in (False, True):
        with pytest.raises(bt.InputError, match="is a link"):
            compare_sample("series", visit.run, overwrite=overwrite)
    assert visit.own_files() == visit.before


def test_an_output_follows_the_users_link_but_not_the_folders(tmp_path):
    visit = Visit("series", tmp_path)
    link(visit.run / "forecasts", visit.outside)
    assert command("predict", visit.run, visit.data, "--out", visit.run / "forecasts" / "mine.csv") == 2
    assert visit.own_files() == visit.before

    link(tmp_path / "latest", visit.run)
    link(tmp_path / "out.csv", visit.outside / "mine.csv")
    assert command("predict", tmp_path / "latest", visit.data, "--out", tmp_path / "out.csv") == 0
    assert "level" in (visit.outside / "mine.csv").read_text()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_in_place_of_a_file_is_not_waited_for(tmp_path):
    visit = Visit("events", tmp_path)
    (visit.run / "preparation.json").unlink()
    os.mkfifo(visit.run / "preparation.json")
    with pytest.raises(bt.InputError, match="special file"):
        bt.load(visit.run)
