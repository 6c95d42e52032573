"""A sentence-transformers model says in its own files how long a text may be, what goes before it, and how to pool."""

import json
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch import Tensor

from backthrough.errors import InputError
from backthrough.tasks.shared.words.hub import Source

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

# Older files have a switch for each kind, and the results are joined in this order.
_SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


@dataclass(frozen=True)
class Conventions:
    """The defaults serve a plain encoder, which has no such files."""

    length: Annotated[int, msgspec.Meta(ge=1)] | None = None
    lower_case: bool = False
    prompt: Annotated[str, msgspec.Meta(max_length=2000)] = ""
    pools_prompt: bool = True
    pooling: Annotated[tuple[Pooling, ...], msgspec.Meta(min_length=1, max_length=6)] = ("mean",)

    def pooled(self, states: Tensor, first: int) -> Tensor:
        """Pool one text's last states (T, width) from the token `first` on, and scale the result to length 1."""
        kept, places = states[first:], torch.arange(first + 1, len(states) + 1).to(states)
        kinds = {
            "cls": kept[0],
            "max": kept.amax(0),
            "mean": kept.mean(0),
            "mean_sqrt_len_tokens": kept.sum(0) / len(kept) ** 0.5,
            "weightedmean": places @ kept / places.sum(),
            "lasttoken": kept[-1],
        }
        return torch.nn.functional.normalize(torch.cat([kinds[kind] for kind in self.pooling]), dim=0)


def read_conventions(source: Source) -> Conventions:
    def read(file: str) -> Any:
        return json.loads(path.read_bytes()) if (path := source.fetch_if_any(file)) else {}

    try:
        if not (folders := {each["type"].rpartition(".")[2]: each["path"] for each in read("modules.json")}):
            return Conventions()
        own, whole = read("sentence_bert_config.json"), read("config_sentence_transformers.json")
        pooling = (
            read(f"{PurePosixPath(folders['Pooling']).name}/config.json") if "Pooling" in folders else {}
        )
        switched = [kind for switch, kind in _SWITCHES.items() if pooling.get(f"pooling_mode_{switch}")]
        kinds = pooling.get("pooling_mode") or switched or "mean"
        length = own.get("max_seq_length") or read("tokenizer_config.json").get("model_max_length")
        found = {
            "length": int(length)
            if length and length < 2**31
            else None,  # A huge number stands for no limit.
            "lower_case": own.get("do_lower_case", False),
            "prompt": whole["prompts"][name] if (name := whole.get("default_prompt_name")) else "",
            "pools_prompt": pooling.get("include_prompt", True),
            "pooling": [kinds] if isinstance(kinds, str) else kinds,
        }
        return msgspec.convert(found, Conventions)
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, msgspec.ValidationError) as error:
        raise InputError(f"The sentence-transformers files of {source} cannot be read: {error}") from error
