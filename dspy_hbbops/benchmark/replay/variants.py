"""What the benchmark can run by name: every method, `paper` with other encoders, and ablations of `pooled`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.methods.base import Method
from dspy_hbbops.methods.pooled.method import Pooled
from dspy_hbbops.methods.registry import get_named_methods
from dspy_hbbops.surrogates.encoders import DEFAULT_ENCODER, Encoder

BERT = "google-bert/bert-base-uncased"
MPNET = "sentence-transformers/all-mpnet-base-v2"


@dataclass(frozen=True)
class Variant:
    method: Method
    encoder_name: str = DEFAULT_ENCODER

    def load_encoder(self) -> Encoder | None:
        return _load_shared_encoder(self.encoder_name) if self.method.needs_encoder else None


def get_variant(name: str) -> Variant:
    methods = get_named_methods()
    variants = {
        **{name: Variant(method) for name, method in methods.items()},
        "paper+bert": Variant(methods["paper"], BERT),
        "paper+mpnet": Variant(methods["paper"], MPNET),
        "pooled-picking": Variant(Pooled(pick_examples=False)),
        "pooled+embeddings": Variant(Pooled(embeddings=True)),
    }
    if name not in variants:
        raise InputError(f"Unknown method {name!r}. Choose from miprov2, miprov2-preset, {', '.join(variants)}.")
    return variants[name]


@functools.cache
def _load_shared_encoder(name: str) -> Encoder:
    """Cached for the process, so that a text is embedded once over all seeds."""
    return Encoder(_load_first_token_encoder(name) if name == BERT else name)


def _load_first_token_encoder(name: str) -> Callable[[list[str]], Any]:
    """Return a function that embeds a text as BERT's [CLS] vector, as in the paper."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name)
    return lambda texts: [tokens[0].tolist() for tokens in model.encode(texts, output_value="token_embeddings")]
