"""`transformers` builds a pretrained encoder from the values in its `config.json` and from its safetensors.

That library is given no name and no folder. So nothing in a model's files can make it fetch anything, read a
pickle or run the model's code.
"""

import importlib.util
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from tokenizers import Tokenizer, normalizers

from backthrough.errors import InputError
from backthrough.extras import how_to_install
from backthrough.tasks.shared.arrays import Indices
from backthrough.tasks.shared.named_model import hushed
from backthrough.tasks.shared.words.growth import check_tokenizer
from backthrough.tasks.text.encoder.conventions import Conventions
from backthrough.tasks.text.tokens import Tokens

_TEXTS_AT_ONCE = 2000
_MOST_TOKENS = 2048  # Attention takes memory by the square of this.
_FEWEST_TOKENS = 8
# These keys say how to load or call a model, and not what it computes. Some can name code or another file.
_NOT_ARCHITECTURE = re.compile(
    r"_.*|.*_implementation|(quantization|kernel|fusion|distributed)_config|transformers_weights|return_dict|torchscript"
)


class Encoded(NamedTuple):
    """The encoder gives this for one text."""

    states: NDArray[np.float16]  # (T, layers, width), each vector with mean 0 and variance 1
    embedding: NDArray[np.float16]  # This is the last layer, pooled and at length 1.


def require_transformers() -> None:
    if importlib.util.find_spec("transformers") is None:
        raise InputError(
            f"--encoder needs the transformers library. Run: {how_to_install('encoder')}\n"
            "Without it, `compare` takes --vectors, and `predict` takes --model tfidf."
        )


class Transformer:
    def __init__(self, files: Sequence[Path], conventions: Conventions, older_keys: bool) -> None:
        config, tokenizer, *self._weights = files
        self._folder, self._conventions = config.parent, conventions
        with self._reading():
            self._class, self._config = _architecture(config.read_bytes(), older_keys)
            check_tokenizer(content := tokenizer.read_text(encoding="utf-8"))
            self._tokenizer: Any = Tokenizer.from_str(content)
            depth = self._config.num_hidden_layers
            self.layers = tuple(sorted({0, depth // 2, depth}))
            self.width: int = self._config.hidden_size
            # RoBERTa and its kin number their positions from 2.
            self.most_tokens: int = min(
                getattr(self._config, "max_position_embeddings", 512) - 2, _MOST_TOKENS
            )
        self._tokenizer.encode_special_tokens = True  # "[SEP]" in a text is ordinary writing.
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        if conventions.lower_case:
            steps = [normalizers.Lowercase(), *filter(None, [self._tokenizer.normalizer])]
            self._tokenizer.normalizer = normalizers.Sequence(steps)
        self._unpooled = 0
        if conventions.prompt and not conventions.pools_prompt:
            marks = self._tokenizer.encode(conventions.prompt).special_tokens_mask
            self._unpooled = len(marks) - marks[-1]  # A closing mark comes after the text.

    def tokenise(self, texts: Sequence[str], limit: int) -> tuple[Tokens, int]:
        """Give each text's first tokens, with the model's prompt and marks, and count the texts that were cut."""
        rows: list[NDArray[np.int32]] = []
        cut = 0
        for encoding in self._encodings(texts, limit):
            written = any(end > len(self._conventions.prompt) for _, end in encoding.offsets)
            rows.append(np.array(encoding.ids if written or encoding.overflowing else [], np.int32))
            cut += bool(encoding.overflowing)
        return Tokens(
            np.concatenate([np.empty(0, np.int32), *rows]), np.array([*map(len, rows)], np.intp)
        ), cut

    def spans(self, text: str, limit: int) -> Indices:
        """Say where each token starts and ends in the text: (T, 2). The model's prompt and marks have no length."""
        (encoding,) = self._encodings([text], limit)
        return np.maximum(
            np.array(encoding.offsets, np.intp).reshape(-1, 2) - len(self._conventions.prompt), 0
        )

    def _encodings(self, texts: Sequence[str], limit: int) -> Iterator[Any]:
        self._tokenizer.enable_truncation(max(_FEWEST_TOKENS, min(limit, self.most_tokens)))
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            chunk = [
                self._conventions.prompt + text.strip() for text in texts[start : start + _TEXTS_AT_ONCE]
            ]
            yield from self._tokenizer.encode_batch(chunk)

    @torch.no_grad()
    def encode(self, ids: Indices, lengths: Indices, device: str = "cpu") -> list[Encoded]:
        """Run the model on (B, T) ids, of which none is empty."""
        mask = torch.from_numpy(np.arange(ids.shape[1]) < lengths[:, None]).to(device)
        inputs = {"input_ids": torch.from_numpy(ids).to(device), "attention_mask": mask.long()}
        output = self._model.to(device)(**inputs, output_hidden_states=True)
        states = torch.stack([output.hidden_states[layer][:, : ids.shape[1]] for layer in self.layers], 2)
        # Layers differ in scale, and some models' states would overflow half precision.
        scaled = torch.nn.functional.layer_norm(states, (self.width,)).half().cpu().numpy()
        texts = []
        for own, last, length in zip(scaled, output.last_hidden_state.cpu(), lengths.tolist(), strict=True):
            embedding = self._conventions.pooled(last[:length], min(self._unpooled, length - 1))
            texts.append(Encoded(own[:length], embedding.half().numpy()))
        return texts

    @cached_property
    def _model(self) -> Any:
        with self._reading(), hushed(), torch.random.fork_rng(devices=[]):
            weights = {name: value for file in self._weights for name, value in load_file(file).items()}
            model, report = self._class.from_pretrained(
                None, config=self._config, state_dict=weights, dtype=torch.float32, output_loading_info=True
            )
            # The library would fill a missing weight with random numbers. The pooler is never used.
            if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
                raise ValueError(f"{len(missing)} of its weights are missing, such as {missing[0]}")
        return model.eval()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (InputError, MemoryError):
            raise
        except Exception as error:  # The libraries raise nothing more specific.
            raise InputError(f"The model in {self._folder} (--encoder) cannot be read: {error}") from error


def _architecture(content: bytes, older_keys: bool) -> tuple[Any, Any]:
    """Find the library's class for a `config.json`, and let the library read its values."""
    import transformers

    library: Any = transformers
    stored = json.loads(
        content,
        object_hook=lambda found: {k: v for k, v in found.items() if not _NOT_ARCHITECTURE.fullmatch(k)},
    )
    kind = stored.get("model_type")
    config = library.CONFIG_MAPPING[kind] if kind in library.CONFIG_MAPPING else None  # noqa: SIM401
    if config in library.MODEL_FOR_TEXT_ENCODING_MAPPING:
        found = library.MODEL_FOR_TEXT_ENCODING_MAPPING[config]
    elif config in library.MODEL_FOR_MASKED_LM_MAPPING and not stored.get("is_encoder_decoder"):
        found = library.MODEL_MAPPING[config]
    else:
        found = None
    if config is None or not isinstance(found, type) or config.sub_configs or "auto_map" in stored:
        raise InputError(
            f"--encoder takes a text encoder that is built into transformers, such as BERT, RoBERTa or MPNet. "
            f"This model, of the type {kind!r}, is of another kind or has code of its own, which is never run."
        )
    if not older_keys:
        own = config().to_dict().keys() - library.PretrainedConfig().to_dict().keys() | {"pad_token_id"}
        stored = {name: stored[name] for name in own & stored.keys()}
    return found, config.from_dict(stored)
