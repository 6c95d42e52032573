import json
from dataclasses import dataclass

import msgspec
import numpy as np
import pytest
from numpy.typing import NDArray

from backthrough.runs.codec import decode, encode


@dataclass
class Words:
    tokens: tuple[str, ...]
    vectors: NDArray[np.float32] | None = None


@dataclass
class Number:
    mean: float
    exact: bool = False


@dataclass
class Whole:
    settings: object
    part: Words | Number | None
    scale: NDArray[np.float32]


def round_trip(whole):
    values, arrays = encode(whole, without="settings")
    return decode(Whole, json.loads(json.dumps(values)), arrays, settings=whole.settings), arrays


@pytest.mark.parametrize("part", [Words(("a", "b")), Number(np.float64(1.5), np.True_), None])
def test_each_class_of_a_union_comes_back(part):
    again, _ = round_trip(Whole(object(), part, np.zeros(1, np.float32)))
    assert again.part == part


def test_an_array_is_halved_only_if_nothing_is_lost():
    vectors, scale = np.float32([[0.5, -3]]), np.float32([0.1, 1e9])
    again, arrays = round_trip(Whole(None, Words(("a",), vectors), scale))
    assert {name: array.dtype for name, array in arrays.items()} == {"part.vectors": "f2", "scale": "f4"}
    np.testing.assert_array_equal(again.part.vectors, vectors, strict=True)
    np.testing.assert_array_equal(again.scale, scale, strict=True)


@pytest.mark.parametrize("part", [{"tokens": [1]}, {"mean": "1"}, {}, [], 3])
def test_a_wrong_type_is_refused(part):
    with pytest.raises((msgspec.ValidationError, TypeError)):
        decode(Whole, {"part": part}, {"scale": np.zeros(1)}, settings=None)
