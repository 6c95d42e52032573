"""A run knows its encoder by a checksum of its files, and by how it reads."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Self

import msgspec

from backthrough.tasks.shared.named_model import NamedModel
from backthrough.tasks.shared.words.hub import TOKENIZER
from backthrough.tasks.text.encoder.conventions import Conventions, read_conventions
from backthrough.tasks.text.encoder.transformer import Transformer, require_transformers

_Size = Annotated[int, msgspec.Meta(ge=1, le=2**16)]


@dataclass(frozen=True)
class Encoder(NamedModel):
    layers: tuple[int, ...]  # The cells read these. The embeddings are layer 0.
    width: _Size
    most_tokens: _Size
    conventions: Conventions = field(default_factory=Conventions)
    older_keys: bool = True
    """This is false for a stored run whose network was built without the older spellings in `config.json`."""

    flag = "--encoder"
    other_files = (TOKENIZER,)

    @classmethod
    def named(cls, name: str, revision: str | None = None) -> Self:
        """Fetch the model that the user has named, and list its files for later commands."""
        require_transformers()
        source, checksum, files = cls.fetch(name, revision)
        conventions = read_conventions(source)
        model = _load(checksum, files, conventions, True)
        return cls(name, source.revision, checksum, model.layers, model.width, model.most_tokens, conventions)

    @cached_property
    def identity(self) -> bytes:
        """Encoders of one identity give the same states for the same tokens."""
        return msgspec.json.encode([self.checksum, self.conventions, self.older_keys])

    def load(self) -> Transformer:
        """Open the model, if the user has named one with this checksum before."""
        require_transformers()
        files = self.files("reads texts through the encoder", "use --model tfidf, which needs no encoder")
        model = _load(self.checksum, files, self.conventions, self.older_keys)
        if (model.layers, model.width, model.most_tokens) != (self.layers, self.width, self.most_tokens):
            raise ValueError("the encoder's sizes are not those of its files")
        return model


@lru_cache(maxsize=1)
def _load(checksum: str, files: tuple[Path, ...], conventions: Conventions, older_keys: bool) -> Transformer:
    return Transformer(files, conventions, older_keys)
