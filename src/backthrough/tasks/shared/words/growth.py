"""A tokenizer's rewriting steps can multiply a text's length, so a stored one is bounded before it runs."""

import json
import math
from typing import Any

from backthrough.errors import InputError

MOST_GROWTH = 4096

# A table of replacements cannot be judged from outside, so a tokenizer may have only one.
_GROWTH = {"Precompiled": 128, "ByteLevel": 2, "Metaspace": 2, "BertNormalizer": 3}


def check_tokenizer(tokenizer: str) -> None:
    """Refuse the content of a `tokenizer.json` whose steps could lengthen a text without bound."""
    parts = json.loads(tokenizer)
    if _growth([parts.get("normalizer"), parts.get("pre_tokenizer")]) > MOST_GROWTH:
        raise InputError(f"The tokenizer's rules could make a text over {MOST_GROWTH:,} times as long.")


def _growth(step: Any) -> float:
    if isinstance(step, list):
        return math.prod(map(_growth, step))
    if not isinstance(step, dict):
        return 1.0
    # A pattern that is not a fixed string can match between any two characters.
    matched = len(step.get("pattern", {}).get("String", ""))
    added = len(step.get("content", "")) + len(step.get("prepend", ""))
    own = max(added / matched, 1) if matched else 1 + added
    return float(own * _GROWTH.get(step.get("type", ""), 1) * _growth(list(step.values())))
