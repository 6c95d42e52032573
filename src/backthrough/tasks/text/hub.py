"""The tokenizer and input embeddings of a Hugging Face model. None of its code or pickles is ever loaded."""

import json
from pathlib import Path

from safetensors import SafetensorError, safe_open

from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.tasks.text.tokens import Pieces
from backthrough.tasks.text.vector_files import Vectors

_TOKENIZER, _WEIGHTS, _SHARDS = "tokenizer.json", "model.safetensors", "model.safetensors.index.json"
_EMBEDDINGS = tuple(
    f"{name}.weight"
    for name in ("word_embeddings", "embed_tokens", "tok_embeddings", "wte", "shared", "embedding")
)


class _Missing(InputError):
    """The model has no such file, or it is not in the cache while the hub cannot be reached."""


def read_model(source: str) -> tuple[list[str], Vectors, str]:
    """The tokens, their vectors and the text of `tokenizer.json`, from a folder or a name on the hub."""
    tokenizer_path = _fetch(source, _TOKENIZER)
    try:
        tokenizer = tokenizer_path.read_text(encoding="utf-8")
        ids = Pieces(tokenizer).vocabulary()
    except Exception as error:  # the library raises nothing more specific
        raise InputError(f"The {_TOKENIZER} of {source} cannot be read: {error}") from error
    vectors = _embeddings(source)
    tokens = sorted((token for token in ids if ids[token] < len(vectors)), key=ids.__getitem__)
    return tokens, vectors[[ids[token] for token in tokens]], tokenizer


def _embeddings(source: str) -> Vectors:
    try:
        with safe_open(_file_of_embeddings(source), "pt") as weights:
            vectors: Vectors = weights.get_tensor(_key(weights.keys(), source)).float().numpy()
    except (SafetensorError, OSError, KeyError, json.JSONDecodeError) as error:
        raise InputError(f"The weights of {source} (--vectors) cannot be read: {error}") from error
    return vectors


def _file_of_embeddings(source: str) -> Path:
    """Fetch the model's one file of weights, or the only shard that is needed."""
    try:
        return _fetch(source, _WEIGHTS)
    except _Missing as missing:
        try:
            index = _fetch(source, _SHARDS)
        except _Missing:
            raise InputError(f"{missing} Pickled weights are not read.") from None
    shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
    return _fetch(source, Path(shards[_key(list(shards), source)]).name)


def _key(keys: list[str], source: str) -> str:
    for ending in (*_EMBEDDINGS, "embeddings"):
        for key in keys:
            if key == ending or key.endswith(f".{ending}"):
                return key
    raise InputError(f"Found no input embeddings among the weights of {source} (--vectors).")


def _fetch(source: str, name: str) -> Path:
    """Find one of the model's files in its folder, in the hub's cache or on the hub."""
    absent = _Missing(f"The model {source} (--vectors) has no {name}.")
    if (folder := Path(source).expanduser()).is_dir():
        if not (folder / name).is_file():
            raise absent
        return folder / name
    try:
        from huggingface_hub import errors, hf_hub_download
    except ImportError:
        raise InputError(
            f"There is no file {source} (--vectors). If that is a model on the Hugging Face hub, "
            f"run: {how_to_install('hub')}"
        ) from None
    try:
        return Path(hf_hub_download(source, name))
    except errors.LocalEntryNotFoundError as error:
        raise _Missing(
            f"There is no file {source} (--vectors). If that is a model on the Hugging Face hub, "
            f"the hub cannot be reached and its {name} is not in the cache."
        ) from error
    except errors.EntryNotFoundError:
        raise absent from None
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(
            f"There is no file {source} (--vectors), and the Hugging Face hub gave no such model: {cause}"
        ) from error
