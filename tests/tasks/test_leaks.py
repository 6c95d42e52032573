"""One rule against leaks holds in every task: what could be looked up is never scored, and the test decides nothing."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import KINDS, OPTIONS, sample, task_of

import backthrough as bt
from backthrough.settings import settings_class
from backthrough.settings.common import CaseSettings
from backthrough.tasks import task_class
from backthrough.tasks.shared import copies
from backthrough.tasks.shared.copies import copies_among, overlapping
from backthrough.tasks.shared.division import Cases, divide
from backthrough.tasks.shared.giveaways import tells_class, tells_number
from backthrough.tasks.shared.ragged import Ragged
from backthrough.tasks.shared.words import pretrained, vector_files

TINY = {"cells": "gru", "seeds": 1, "epochs": 1, "hidden": 8, "threads": 1, "refit": False, "quiet": True}


def compare(kind, data, out, **options):
    return getattr(bt, f"compare_{task_of(kind)}")(data, **TINY | options, out=out)


def task(kind, data, **options):
    return task_class(task_of(kind))(data, settings_class(task_of(kind)).from_dict(options))


def long_table(sequences, **columns):
    return (
        pd.DataFrame({"x": [*sequences], **columns}).explode("x").astype({"x": float}).reset_index(names="id")
    )


def planted(kind, leak, rng):
    """Make 160 cases from 40 sources, each with a random label. A source's cases are copies, a group or windows."""
    source = rng.permutation(160) % 40
    label, marks = (np.arange(40) % 2)[source], rng.integers(0, 60, (40, 12))[source]
    about = {"label": label}
    if leak == "groups":
        marks[:, 0], about["author_id"] = rng.integers(0, 60, 160), source
    if kind == "text":
        texts = [" ".join(f"w{mark}" for mark in row) for row in marks]
        return pd.DataFrame({"text": texts, **about}), {"text": "text", "folds": 4}
    if kind == "trees":
        terms = ["f(g({},{},{},{},{},{}),g({},{},{},{},{},{}))".format(*row) for row in marks]
        return pd.DataFrame({"term": terms, **about}), {"term": "term", "label": "label", "folds": 2}
    if kind == "sequences":
        if leak == "overlaps":
            whole, starts = rng.normal(size=(40, 36)), pd.Series(source).groupby(source).cumcount() * 2
            marks = [whole[at, start : start + 30] for at, start in zip(source, starts, strict=True)]
        return long_table(marks, **about), {"id": "id", "label": "label", "folds": 3}
    if kind == "events":
        return np.stack([marks, marks[:, ::-1]], 2).tolist(), {}
    if leak == "copies":
        return marks.tolist(), {}
    log = pd.DataFrame({"event": [*marks], "author_id": source}).explode("event").reset_index(names="case")
    return log, {"id": "case", "event": "event"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "leak"),
    [(kind, leak) for kind in ("text", "trees", "sequences", "logs") for leak in ("copies", "groups")]
    + [("sequences", "overlaps"), ("events", "copies")],
)
def test_nothing_is_learned_from_noise_unless_the_user_lets_it_be_looked_up(kind, leak, tmp_path):
    data, options = planted(kind, leak, np.random.default_rng(0))
    assert compare(kind, data, tmp_path / "kept apart", **options).results["learned"] is False
    allowed = {"group": "none"} if leak == "groups" else {"keep_copies": True}
    assert compare(kind, data, tmp_path / "allowed", **options, **allowed).results["learned"] is True


def planted_series(rng):
    """Make a random walk in two shops, with a column that holds tomorrow's value in other units."""
    walk = pd.DataFrame(
        {"day": np.arange(400), "y": rng.normal(size=400).cumsum(), "other": rng.normal(size=400)}
    )
    walk = walk.assign(next_day=1.8 * walk["y"].shift(-1) + 32, same_day=2 * walk["y"])[:-1]
    data = pd.concat([walk.assign(shop=shop) for shop in "ab"])
    return data, {"target": "y", "id": "shop", "time": "day", "lookback": 5, "lead": 1}


@pytest.mark.slow
def test_nothing_is_learned_from_a_random_walk_unless_the_user_names_its_future(tmp_path):
    data, options = planted_series(np.random.default_rng(0))
    options |= {"windows": 256}
    assert compare("series", data, tmp_path / "aside", **options).results["learned"] is False
    assert (
        compare("series", data, tmp_path / "named", **options, inputs="next_day").results["learned"] is True
    )


def test_only_an_input_that_runs_ahead_gives_a_series_away():
    data, options = planted_series(np.random.default_rng(0))
    made = task("series", data, **options)
    assert made.panel.recipe.inputs == ("other", "same_day") and made.panel.values.shape[1] == 3
    assert "giving the answer away: 'next_day'" in " ".join(made.notes)
    assert task("series", data, **options | {"lead": 0}, history=False).panel.recipe.inputs == ("other",)


def with_two_test_parts(kind, folder):
    """Give two data sets that differ only in the test part, with their options."""
    data, other, options = sample(kind), sample(kind, seed=1), OPTIONS[kind]
    if kind == "series":
        changed = data.assign(level=data["level"].where(data.index < 136, 3 * other["level"]))
        periods = {"validation_from": data["time"][112], "test_from": data["time"][136]}
        return [(each, options | periods) for each in (data, changed)]
    if kind == "text":
        data = data.assign(
            story=data["story"] + " " + data.index.astype(str), part=np.repeat(["train", "test"], 80)
        )
        changed = pd.concat([data[:80], other[80:].assign(story="new " + other["story"], part="test")])
        return [(each, options | {"folds": None, "split_column": "part"}) for each in (data, changed)]
    if kind == "trees":
        for name, form in (("a.csv", "f(z,{})"), ("b.csv", "g({},y,x)")):
            other = other.assign(label=1 - other["label"])
            other.assign(term=other["term"].map(form.format)).to_csv(folder / name, index=False)
        return [(data, options | {"test": folder / name}) for name in ("a.csv", "b.csv")]
    if kind == "events":
        return [
            ({"train": data, "test": test}, options)
            for test in (other[:8], (np.array(other[8:]) + 2).tolist())
        ]
    if kind == "logs":
        data.loc[data.index[9::20], "time"] += pd.Timedelta(
            days=40
        )  # These early cases end in the test period.
        late = data["time"] >= data["time"][135]
        return [
            (each, options) for each in (data, data.assign(activity=data["activity"].mask(late, "audit")))
        ]
    tested = data["part"] == "test"
    changed = data.assign(x=data["x"].mask(tested, 9 * data["x"]), kind=data["kind"].mask(tested, "rise"))
    return [(each, options) for each in (data, changed)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_another_test_part_gives_the_same_models_thresholds_and_choice(kind, tmp_path):
    pairs = with_two_test_parts(kind, tmp_path)
    first, second = (
        compare(kind, data, tmp_path / str(at), **options) for at, (data, options) in enumerate(pairs)
    )
    assert first.best == second.best and not first.scores.equals(second.scores)
    new = sample(kind, seed=2)
    for name, model in first.results["models"].items():
        assert model["validation"] == second.results["models"][name]["validation"]
        pd.testing.assert_frame_equal(*(run.predict(new, model=name, refit=False) for run in (first, second)))


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([None, 2, 5]), st.booleans(), st.booleans())
def test_no_two_parts_share_a_group_a_copy_or_an_overlap(seed, folds, grouped, fixed):
    rng, count = np.random.default_rng(seed), 200
    content, persons, pairs = (
        rng.integers(0, 900, count),
        np.arange(count) // 4,
        rng.integers(0, count, (20, 2)),
    )
    content[::17] = 0
    cases = Cases(
        noun="case",
        strata=rng.random((count, 2)) < 0.3,
        content=content,
        overlaps=pairs,
        columns=pd.DataFrame({"Person ID": persons}) if grouped else None,
        parts=(persons % 5 == 0) * 2 if fixed else None,
    )
    division = divide(cases, CaseSettings(), [], folds=folds)
    for split in [*division.splits, division.final]:
        part = np.full(count, np.nan)
        for at, rows in enumerate(split):
            part[rows] = at
        assert np.isfinite(part).mean() > 0.7
        for keys in (content, persons)[: 1 + grouped]:
            assert pd.Series(part).groupby(keys).nunique().max() == 1
        assert not (abs(part[pairs[:, 0]] - part[pairs[:, 1]]) > 0).any()
    if folds and not fixed:
        assert sorted(np.concatenate(division.tests)) == list(range(count))


SCALINGS = {
    "raw": lambda x: x,
    "standard": lambda x: ((x - x.mean()) / x.std()).round(3),
    "range": lambda x: ((x - x.min()) / np.ptp(x)).astype(np.float32),
}


@pytest.mark.parametrize("scaling", SCALINGS)
def test_the_windows_of_one_long_recording_are_divided_into_stretches(scaling):
    rng = np.random.default_rng(0)
    whole, starts = rng.normal(size=2000).round(2), rng.permutation(np.arange(0, 1950, 10))
    table = long_table([SCALINGS[scaling](whole[at : at + 50]) for at in starts], label=starts // 100 % 2)
    for train, validation, test in task("sequences", table, id="id", label="label").division.splits:
        for one, other in ((train, test), (validation, test), (train, validation)):
            # A window that was scaled is known by twelve steps or more.
            assert abs(starts[one, None] - starts[other]).min() >= (50 if scaling == "raw" else 40)
        assert len(train) > 100


@pytest.mark.parametrize("most_tries", [0, 10**6])
def test_the_prefixes_of_a_recording_stay_together(most_tries, monkeypatch):
    monkeypatch.setattr(copies, "_MOST_TRIES", most_tries)
    rng = np.random.default_rng(0)
    whole, (source, more) = rng.normal(size=(40, 40)), np.divmod(rng.permutation(200), 5)
    table = long_table(
        [whole[at, : 20 + 4 * k] for at, k in zip(source, more, strict=True)], label=source % 2
    )
    for split in task("sequences", table, id="id", label="label").division.splits:
        assert sum(len(set(source[rows])) for rows in split) == 40 and sum(map(len, split)) == 200
    if most_tries:
        table["part"] = np.where(more[table["id"]] + source[table["id"]] < 12, "test", "train")
        split = task("sequences", table, id="id", label="label", split_column="part").division.splits[0]
        assert sum(len(set(source[rows])) for rows in split) == 40


def test_clips_overlap_if_they_share_samples_of_one_file():
    spans = np.array([[0, 50, 150], [1, 0, 100], [0, 0, 100], [0, 100, 200], [1, 100, 200], [0, 60, 70]])
    assert sorted(map(sorted, overlapping(spans).tolist())) == [[0, 2], [0, 3], [0, 5], [2, 5]]


@pytest.mark.parametrize("signal", ["bits", "walk", "rest", "preamble", "sine", "saw", "spike"])
def test_sequences_that_agree_by_chance_or_by_design_do_not_overlap(signal):
    rng = np.random.default_rng(0)
    steps, size, phase = np.arange(60), rng.uniform(1, 2, (500, 1)), rng.uniform(0, 60, (500, 1))
    values = {
        "sine": (size * np.sin(0.3 * steps + phase)).round(4),
        "saw": size * ((steps + phase) / 7.3 % 1),
        "spike": size * (steps == phase.round()) + rng.normal(0, 0.001, (500, 60)),
        "bits": rng.integers(0, 2, (500, 60)),
        "walk": rng.integers(-1, 2, (500, 60)).cumsum(1) + rng.integers(0, 50, (500, 1)),
        "rest": np.pad(rng.normal(size=(500, 20)), ((0, 0), (20, 20))),
        "preamble": np.hstack([np.tile(rng.normal(size=30), (500, 1)), rng.normal(size=(500, 30))]),
    }[signal]
    assert not len(copies_among(values.reshape(-1, 1).astype(float), Ragged(np.full(500, 60))).overlaps)


@pytest.mark.parametrize("decimals", [3, 8])
@pytest.mark.parametrize("signal", ["spectrum", "days", "exact days", "pulses", "triangle", "stimulus"])
def test_measurements_that_repeat_well_are_no_rescaled_windows(signal, decimals):
    rng = np.random.default_rng(0)
    steps, size, phase = np.arange(100), rng.uniform(1, 2, (300, 1)), rng.uniform(0, 24, (300, 1))
    shapes, noise = rng.normal(size=(3, 100)), rng.normal(size=(300, 100))
    days = size * shapes[0, (steps + phase.astype(int)) % 24]
    values = {
        "spectrum": size * shapes[np.arange(300) % 3] + 0.02 * noise,
        "days": days + 0.005 * noise,
        "exact days": np.linspace(1, 2, 300)[:, None] * days / size,
        "pulses": size * np.exp(-((steps + phase) % 13) / 3) + 0.002 * noise,
        "triangle": size * abs((steps + phase) / 9.3 % 1 - 0.5) + 0.002 * noise,
        "stimulus": np.stack([size * shapes[0], size * shapes[1] + 0.2 * noise], 2),
    }[signal].round(decimals)
    assert not len(copies_among(values.reshape(30_000, -1), Ragged(np.full(300, 100))).overlaps)


@pytest.mark.parametrize("kind", [np.float16, np.float32, np.float64])
def test_rescaled_windows_of_a_pulse_overlap_by_their_noise_and_not_by_their_period(kind):
    rng, starts = np.random.default_rng(0), np.arange(0, 3000, 50)
    whole = np.exp(-(np.arange(3050) % 25) / 3) + rng.normal(0, 0.01, 3050)
    windows = np.concatenate([SCALINGS["range"](whole[at : at + 100]) for at in starts]).astype(kind)
    found = copies_among(windows[:, None].astype(float), Ragged(np.full(60, 100))).overlaps
    assert sorted(found.tolist()) == [[at, at + 1] for at in range(59)]


def test_scaled_windows_overlap_only_if_their_channels_all_do():
    rng = np.random.default_rng(0)
    whole = rng.normal(size=(90, 2)).cumsum(0)
    windows = np.stack([whole[:60], whole[30:] * [3, 0.1] + 7, whole[10:70]])
    windows[2, :, 1] = rng.permutation(windows[2, :, 1]).round()
    assert copies_among(np.vstack(windows), Ragged(np.full(3, 60))).overlaps.tolist() == [[0, 1]]


@pytest.mark.parametrize("kind", ["series", "sequences"])
@pytest.mark.parametrize("reach", [1, 900])
def test_the_test_rows_do_not_say_whether_a_code_in_training_is_real(kind, reach):
    rng, rows = np.random.default_rng(0), np.arange(600)
    x = np.where(rows % 100 == 5, 999, rng.random(600) * np.where(rows < 540, 1, reach))
    table = pd.DataFrame({"x": x, "y": rng.random(600)})
    if kind == "series":
        assert np.nanmax(task(kind, table, target="y", lookback=4, lead=1).panel.values[:420]) < 1
    else:
        table = table.assign(id=rows // 10, part=np.where(rows < 540, "train", "test"))
        made = task(kind, table, id="id", target="y", split_column="part")
        assert np.isnan(made.dataset.steps.values[:540]).sum() == 6


@pytest.mark.parametrize("kind", ["series", "sequences"])
@pytest.mark.parametrize(("code", "spread"), [(999, 100), (-99, 12), (-9999, 6000)])
def test_a_code_that_training_has_only_once_is_no_test_target(kind, code, spread):
    rng, rows = np.random.default_rng(0), np.arange(600)
    coded = (rows == 105) | ((rows >= 540) & (rows % 5 == 2))
    table = pd.DataFrame({"x": rng.random(600), "y": np.where(coded, code, rng.normal(0, spread, 600))})
    if kind == "series":
        truth = task(kind, table, target="y", lookback=4, lead=1).panel.truth
    else:
        table = table.assign(id=rows // 10, part=np.where(rows < 540, "train", "test"))
        truth = task(kind, table, id="id", target="y", split_column="part").dataset.truth
    assert np.array_equal(np.isnan(truth).ravel(), coded)


@pytest.mark.parametrize("kind", ["text", "trees"])
def test_a_rare_word_of_the_test_part_has_no_vector_as_in_new_data(kind, tmp_path, monkeypatch):
    for module in (pretrained, vector_files):
        monkeypatch.setattr(module, "COMMONEST", 2)
    (tmp_path / "vectors.txt").write_text(
        "".join(f"{word} {at} 1\n" for at, word in enumerate(["a", "b", *range(60)]))
    )
    data = pd.DataFrame({"words": [f"a({at})" for at in range(60)], "label": np.arange(60) % 2})
    options = {"text": "words"} if kind == "text" else {"term": "words", "label": "label"}
    made = task(kind, data, **options, folds=3, vectors=tmp_path / "vectors.txt")
    for index in (0, 3):
        run = made.fold(index).preparation
        known = (run.reader if kind == "text" else run.vectors.pretrained).tokens
        assert [at for at in range(60) if str(at) not in known] == made.division.split(index).test.tolist()


def test_a_column_that_tells_the_target_is_asked_about_and_the_flags_settle_it():
    data, options = planted("text", "groups", np.random.default_rng(0))
    data = data.rename(columns={"author_id": "vp"})
    with pytest.raises(bt.InputError, match=r"'vp' looks like a group.*--group vp.*--group none"):
        task("text", data, **options)
    assert task("text", data, **options, group="vp").division.group.name == "vp"
    for settled in ({"group": "none"}, {"ignore": "vp"}):
        assert not task("text", data, **options, **settled).division.warnings
    unrelated = task("text", data.assign(vp=np.arange(160) // 4), **options)
    assert "`--group vp`" in unrelated.division.warnings[0]


@pytest.mark.slow
def test_a_group_that_was_found_by_name_may_have_blanks_in_predict_too(tmp_path):
    data, options = planted("text", "groups", np.random.default_rng(0))
    data["author_id"] = data["author_id"].map("a{}".format).mask(data.index % 20 == 0)
    run = compare("text", data, tmp_path, **options | {"folds": 2})
    coded = run.predict(data)
    assert len(coded) == 160 and "empty in 8 rows" in " ".join(coded.attrs["notes"])
    assert run.totals(coded) is None
    assert run.totals(run.predict(data.dropna()))["texts"].sum() == 152


def test_a_split_that_parts_known_speakers_or_is_all_copies_needs_a_flag():
    rng = np.random.default_rng(0)
    about = {"label": np.arange(60) % 2, "part": np.repeat(["train", "test"], 30)}
    options = {"id": "id", "label": "label", "split_column": "part"}
    spoken = long_table(rng.normal(size=(60, 8)), speaker=np.arange(60) // 2 % 5, **about)
    with pytest.raises(bt.InputError, match=r"in two parts.*--folds.*'speaker'.*--group none"):
        task("sequences", spoken, **options)
    assert task("sequences", spoken, **options, group="none").division.group is None
    doubled = long_table(np.tile(rng.normal(size=(30, 8)), (2, 1)), **about)
    with pytest.raises(
        bt.InputError, match=r"Most training sequences are also in another part.*--keep-copies"
    ):
        task("sequences", doubled, **options)
    assert "`--keep-copies`" in task("sequences", doubled, **options, keep_copies=True).division.warnings[0]


def test_a_test_file_of_trees_takes_its_copies_out_of_training(tmp_path):
    trees = [f"({at % 2} (_ w{at}) (_ v{at % 7}))" for at in range(60)]
    (tmp_path / "train.txt").write_text("\n".join(trees))
    (tmp_path / "test.txt").write_text("\n".join(trees[:39:-1]))
    fold = task("trees", tmp_path / "train.txt", test=tmp_path / "test.txt").fold(0)
    assert (len(fold.train) + len(fold.validation), len(fold.test)) == (40, 20)
    assert not {f"w{at}" for at in range(40, 60)} & set(fold.preparation.vocabulary)


def test_a_log_is_cut_by_time_and_an_open_case_has_no_end():
    steps = ["open", "sort", "work", "test", "close"]
    log = pd.DataFrame([(at, step, at + 7 * k) for at in range(200) for k, step in enumerate(steps)])
    log = log.set_axis(["ticket", "step", "day"], axis=1).query("day < 200")
    made = task("logs", log, id="ticket", event="step", time="day")
    assert [part.times.max() for part in made.parts.judged] == [139, 169, 199]
    for part in [*made.parts.judged, *made.parts.final[:2]]:
        assert part.is_open.tolist() == (part.lengths < 5).tolist()
    assert made.fold(0).baseline("transitions").test["accuracy"] == 1


@pytest.mark.parametrize("leak", ["copies", "groups"])
def test_the_cases_of_a_log_that_belong_together_count_once_in_a_paired_test(leak):
    data, options = planted("logs", leak, np.random.default_rng(0))
    fold = task("logs", data, **options).fold(0)
    assert (len(fold.test.lengths), len(fold.baseline("transitions").score.without)) == (24, 6)


def test_the_usual_paths_of_a_log_are_no_copies():
    paths = [[f"{kind}{step}" for step in range(20)] for kind in "ab"]
    assert task("logs", paths * 30).parts.division.blocks.max() == 59


def test_an_input_that_gives_the_answer_away_is_set_aside_until_it_is_named():
    rng = np.random.default_rng(0)
    table = long_table(rng.normal(size=(30, 10)))
    table = table.assign(state=rng.choice(["sit", "run", "walk"], 300), power=rng.normal(size=300))
    table = table.assign(
        code=table["state"].map({"sit": 7, "run": 2, "walk": 4}), watts=np.exp(table["power"])
    )
    for options, twin in (({"label": "state"}, "code"), ({"target": "power"}, "watts")):
        made = task("sequences", table, id="id", **options)
        assert twin not in made.dataset.inputs and f"giving the answer away: '{twin}'" in " ".join(made.notes)
        assert made.dataset.steps.values.shape[1] == len(made.dataset.inputs) > 1
        assert task("sequences", table, id="id", inputs=["x", twin], **options).dataset.inputs == ["x", twin]


@pytest.mark.parametrize("given", ["split_column", "test"])
def test_the_test_sequences_make_no_input_of_a_constant_or_a_counter(given, tmp_path):
    rng = np.random.default_rng(0)
    table = long_table(
        rng.normal(size=(40, 8)), label=np.arange(40) % 2, part=np.repeat(["train", "test"], 20)
    )
    tested, noise = table["part"] == "test", rng.normal(size=320)
    table = table.assign(gain=np.where(tested, noise, 1), wear=np.where(tested, noise, abs(noise).cumsum()))
    table[tested].to_csv(tmp_path / "test.csv", index=False)
    data, value = (table[~tested], tmp_path / "test.csv") if given == "test" else (table, "part")
    assert task("sequences", data, id="id", label="label", **{given: value}).dataset.inputs == ["x"]


def test_a_price_does_not_give_away_the_next_although_their_levels_agree():
    rng = np.random.default_rng(0)
    prices = np.exp(rng.uniform(1, 6, (40, 1)) + rng.normal(0, 0.001, (40, 31)).cumsum(1))
    for later in (prices[:, 1:].ravel(), prices[:, -1].repeat(30)):
        table = long_table(prices[:, :-1]).assign(later=later, per_unit=(1 / later).round(7))
        assert tells_number(table["x"].to_numpy(), later)
        assert task("sequences", table, id="id", target="later").dataset.inputs == ["x"]


def test_a_good_predictor_is_no_giveaway():
    rng, owners = np.random.default_rng(0), np.arange(2000) // 10
    truth, rare = rng.normal(size=2000), np.arange(2000.0) < 10
    assert not tells_number(truth + rng.normal(0, 0.05, 2000), truth)
    assert not tells_class(truth, (truth > 0) * 1.0, owners)
    assert not tells_class(np.arange(2000.0) % 2, rare * 1.0, owners)


def test_under_folds_the_report_makes_no_claim_that_the_test_had_no_say(sample_run):
    report = " ".join(sample_run.report.read_text(encoding="utf-8").split())
    assert ("Test data had no say" in report) == ((sample_run.settings.get("folds") or 1) == 1)
