"""These functions find a Hugging Face model's files. None of its code or pickles is ever fetched."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.tasks.shared.words.splitting import Pieces
from backthrough.tasks.shared.words.vector_files import Vectors

CONFIG, TOKENIZER = "config.json", "tokenizer.json"

_WEIGHTS, _SHARDS = "model.safetensors", "model.safetensors.index.json"
_EMBEDDINGS = tuple(
    f"{name}.weight"
    for name in ("word_embeddings", "embed_tokens", "tok_embeddings", "wte", "shared", "embedding")
)


class _Missing(InputError):
    """The model has no such file, or it is not in the cache while the hub cannot be reached."""


@dataclass(frozen=True)
class Source:
    """The user has named this folder, or this model on the hub, with `flag`."""

    name: str
    flag: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.flag})"

    @property
    def is_folder(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    def fetch(self, file: str) -> Path:
        """Find one of the model's files in its folder, in the hub's cache or on the hub."""
        absent = _Missing(f"The model {self} has no {file}.")
        if self.is_folder:
            if not (path := Path(self.name).expanduser() / file).is_file():
                raise absent
            return path
        nothing = f"There is no file or folder {self}"
        if Path(self.name).expanduser().is_absolute() or self.name.startswith("."):
            raise InputError(f"{nothing}.")
        try:
            from huggingface_hub import errors, hf_hub_download
        except ImportError:
            raise InputError(
                f"{nothing}. If that is a model on the Hugging Face hub, run: {how_to_install('hub')}"
            ) from None
        try:
            return Path(hf_hub_download(self.name, file, revision=self.revision))
        except errors.LocalEntryNotFoundError as error:
            if isinstance(why := error.__cause__, errors.HfHubHTTPError) and why.response.status_code == 404:
                raise absent from None  # A mirror answers so, without the hub's own error code.
            raise _Missing(
                f"{nothing}. If that is a model on the Hugging Face hub, the hub cannot be reached and its "
                f"{file} is not in the cache. Connect once, or copy the model's folder here and name that."
            ) from error
        except errors.EntryNotFoundError:
            raise absent from None
        except (OSError, ValueError) as error:
            cause = str(error).strip().splitlines()[0]
            raise InputError(f"{nothing}, and the Hugging Face hub gave no such model: {cause}") from error

    def fetch_if_any(self, file: str) -> Path | None:
        """Find a file that a model need not have. While the hub cannot be reached, its absence must be on record."""
        try:
            return self.fetch(file)
        except _Missing as missing:
            if missing.__cause__ is not None:
                from huggingface_hub import try_to_load_from_cache

                if try_to_load_from_cache(self.name, file, revision=self.revision) is None:
                    raise
            return None

    def weights(self, wanted: Callable[[list[str]], list[str]] = list) -> list[Path]:
        """Fetch the model's one file of weights, or the shards that hold the `wanted` of its tensors."""
        try:
            return [self.fetch(_WEIGHTS)]
        except _Missing as missing:
            try:
                index = self.fetch(_SHARDS)
            except _Missing:
                raise InputError(f"{missing} Pickled weights are not read.") from None
        try:
            shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
            names = sorted({Path(shards[key]).name for key in wanted(list(shards))})
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"The {_SHARDS} of {self} cannot be read: {error}") from error
        return [self.fetch(name) for name in names]


def read_model(name: str) -> tuple[list[str], Vectors, str]:
    """Return the tokens, their input embeddings and the text of `tokenizer.json`, for `--vectors`."""
    source = Source(name, "--vectors")
    tokenizer_path = source.fetch(TOKENIZER)
    try:
        tokenizer = tokenizer_path.read_text(encoding="utf-8")
        ids = Pieces(tokenizer).vocabulary()
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"The {TOKENIZER} of {name} cannot be read: {error}") from error
    vectors = _embeddings(source)
    tokens = sorted((token for token in ids if ids[token] < len(vectors)), key=ids.__getitem__)
    return tokens, vectors[[ids[token] for token in tokens]], tokenizer


def _embeddings(source: Source) -> Vectors:
    (file,) = source.weights(lambda keys: [_key(keys, source)])
    try:
        with safe_open(file, "pt") as weights:
            vectors: Vectors = weights.get_tensor(_key(weights.keys(), source)).float().numpy()
    except (SafetensorError, OSError) as error:
        raise InputError(f"The weights of {source} cannot be read: {error}") from error
    return vectors


def _key(keys: list[str], source: Source) -> str:
    for ending in (*_EMBEDDINGS, "embeddings"):
        for key in keys:
            if key == ending or key.endswith(f".{ending}"):
                return key
    raise InputError(f"Found no input embeddings among the weights of {source}.")
