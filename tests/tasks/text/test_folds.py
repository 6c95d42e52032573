import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import backthrough as bt
from backthrough.settings.text import TextSettings
from backthrough.tasks.shared import batches
from backthrough.tasks.shared.splits import deal
from backthrough.tasks.text import TextTask


def task(data, **options):
    return TextTask(data, TextSettings(text="story", **options))


@settings(max_examples=40)
@given(st.lists(st.integers(1, 30), min_size=10, max_size=40), st.sampled_from([[0.85, 0.15], [0.1] * 10]))
def test_no_group_is_split_and_no_part_is_empty(sizes, shares):
    rng = np.random.default_rng(len(sizes))
    groups = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    parts = deal(rng.random((len(groups), 3)) < [0, 0.05, 0.5], groups, shares)
    assert len(set(zip(groups, parts, strict=True))) == len(sizes)
    assert set(parts) == set(range(len(shares)))


@pytest.mark.parametrize("size", [1, 6])
def test_folds_are_balanced_over_categories(size):
    rng = np.random.default_rng(0)
    codes = rng.random((1800, 8)) < np.geomspace(0.008, 0.6, 8)
    parts = deal(codes, np.arange(1800) // size, [0.1] * 10)
    counts = np.array([codes[parts == part].sum(0) for part in range(10)])
    by_chance = np.sqrt(180 * codes.mean(0) * (1 - codes.mean(0)))
    assert (counts.std(0) < 0.5 * by_chance).all()
    assert counts.min() >= 1
    assert np.ptp(np.bincount(parts)) <= 2 * max(size, 3)


def test_every_text_is_tested_once_and_parts_share_no_group(stories):
    made = task(stories, group="person", folds=3)
    splits = [made.fold(index).split for index in range(4)]
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(240))
    assert not len(splits[-1].test)
    for split in splits:
        assert sorted(np.concatenate(split)) == list(range(240))
        assert sum(stories["person"][rows].nunique() for rows in split) == 60


def test_the_test_part_has_no_say_in_what_is_fitted(stories):
    stories = stories.assign(story=stories["story"] + " " + stories.index.astype(str))  # None is a copy.
    marked = stories.drop(columns="person").assign(part=np.repeat(["train", "dev", "Test"], [140, 50, 50]))
    changed = marked.copy()
    changed.loc[190:, "story"] = "neu neu die prüfung"
    changed.loc[190:, ["hope", "work", "fear"]] = 1 - changed.loc[190:, ["hope", "work", "fear"]]
    first, second = (task(frame[::-1], split_column="part").fold(0) for frame in (marked, changed))
    assert first.preparation.reader == second.preparation.reader
    np.testing.assert_equal(first.baseline("tfidf").fitted, second.baseline("tfidf").fitted)


def test_a_test_text_with_two_codes_does_not_change_the_rule(stories):
    frame = stories[["story", "hope"]].assign(
        fear=1 - stories["hope"], part=np.repeat(["train", "test"], [200, 40])
    )
    frame.loc[239, ["hope", "fear"]] = 1
    assert task(frame, split_column="part").choice == "one"


def test_a_split_without_validation_gets_one_from_training(stories):
    split = (
        task(stories.assign(part=np.repeat(["train", "test"], [200, 40])), split_column="part").fold(0).split
    )
    assert (len(split.validation), split.test.min()) == (pytest.approx(30, abs=2), 200)


def test_too_little_data_for_the_folds_is_explained(stories):
    rare = stories.drop(columns="person").assign(praise=(stories.index % 100 == 0).astype(int))
    with pytest.raises(
        bt.InputError, match=r"Too rare for 10 folds.*'praise' \(in 3 distinct texts\).*--ignore.*--folds 3"
    ):
        task(rare)
    assert task(rare, folds=3).folds == 3
    assert task(rare, ignore="praise").corpus.categories == ["hope", "work", "fear"]
    with pytest.raises(bt.InputError, match=r"'praise' \(in 2 groups\)"):
        task(stories.assign(praise=(stories.index < 8).astype(int)), group="person")
    with pytest.raises(bt.InputError, match=r"Too common.*'praise' \(absent from 3 distinct texts\)"):
        task(rare.assign(praise=1 - rare["praise"]))
    with pytest.raises(bt.InputError, match=r"only 4 groups.* 10 folds. Give --folds 4.*'picture'"):
        task(stories, group="picture", folds=10)
    assert task(stories, group="picture").folds == 4
    with pytest.raises(bt.InputError, match="No word comes twice"):
        task(stories.assign(story=[f"id{row}" for row in stories.index]))


def test_batches_hold_each_text_once():
    rng = np.random.default_rng(0)
    lengths, groups = rng.geometric(0.05, 1000), rng.integers(0, 200, 1000)
    bucketed, grouped = batches.bucketed(lengths, 32, rng), batches.whole_groups(lengths, groups, 32, rng)
    shuffled, bounded = batches.shuffled(1000, 32, rng), batches.by_length(lengths, 100)
    for each in (bucketed, grouped, shuffled, bounded):
        assert sorted(np.concatenate(each)) == list(range(1000))

    def padded(rows):
        return len(rows) * lengths[rows].max()

    assert sum(map(padded, bucketed)) < 1.3 * lengths.sum() < sum(map(padded, shuffled)) / 2
    assert sum(len(set(groups[rows])) for rows in grouped) == len(set(groups))
    assert all(padded(rows) <= 100 or len(rows) == 1 for rows in bounded)
