"""One predictor's demos, searchable by the similarity of their inputs."""

import base64
import functools
import hashlib
import json
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from dspy.predict.predict import serialize_object
from rich.console import Console
from rich.progress import track

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.surrogates.encoders import Encoder, EncoderSpec
from dspy_hbbops.surrogates.vector_search import VectorSearch
from dspy_hbbops.teleprompt.field_text import to_json_data

BATCH_SIZE = 256
MAX_FIELD_CHARACTERS = 2_000
# An input is searched once for each demo count in the retrieval race.
MAX_CACHED_QUERIES = 512
# Vectors are rounded to this dtype when they are computed, so that a saved index ranks exactly as the original.
STORED_DTYPE = "<f2"
# Other hardware or another precision changes a unit vector by less than this.
MAX_ENCODER_DISTANCE = 0.1

DemoFields = Mapping[str, Any]


class DemoIndex:
    """Thread-safe. The encoder is loaded and the vectors are computed on first use.

    Args:
        demos: Demos with distinct values of `compute_duplicate_key`.
        input_fields: The fields that are compared.
        encoder_spec: The sentence encoder.
    """

    def __init__(self, demos: Sequence[DemoFields], input_fields: Sequence[str], encoder_spec: EncoderSpec) -> None:
        self.demos = demos
        self.input_fields = list(input_fields)
        self._encoder_spec = encoder_spec
        self._vectors = np.empty((0, 0), np.float32)
        self._embedded_count = 0
        self._search: VectorSearch | None = None
        self._lock = threading.Lock()

    @functools.cached_property
    def encoder(self) -> Encoder:
        """An encoder that is already loaded can be assigned."""
        return Encoder(self._encoder_spec)

    @functools.cached_property
    def _embed_cached_query(self) -> Callable[[tuple[str, ...]], np.ndarray]:
        return functools.lru_cache(MAX_CACHED_QUERIES)(lambda texts: self._embed_texts([texts])[0])

    @property
    def encoder_name(self) -> str | None:
        """None for a function, which cannot be saved."""
        return str(self._encoder_spec) if isinstance(self._encoder_spec, str | Path) else None

    def embed_next_batch(self) -> bool:
        """Return False if every demo was already embedded."""
        with self._lock:
            start = self._embedded_count
            if start == len(self.demos):
                return False
            demos = self.demos[start : start + BATCH_SIZE]
            vectors = self._embed_texts([format_input_texts(demo, self.input_fields) for demo in demos])
            if start == 0:
                self._vectors = np.empty((len(self.demos), vectors.shape[1]), np.float32)
            self._vectors[start : start + len(vectors)] = vectors.astype(STORED_DTYPE)
            self._embedded_count += len(vectors)
            return True

    def build_search(
        self, show_progress: bool = False, before_batch: Callable[[], None] = lambda: None
    ) -> VectorSearch:
        """Embed the remaining demos, and return the search over all of them."""
        if self._search is not None:
            return self._search
        batch_starts: Any = range(self._embedded_count, len(self.demos), BATCH_SIZE)
        console = Console(stderr=True)
        if show_progress and len(batch_starts) > 1 and (console.is_terminal or console.is_jupyter):
            batch_starts = track(batch_starts, f"Embedding {len(self.demos):,} demos", console=console, transient=True)
        for _ in batch_starts:
            before_batch()
            self.embed_next_batch()
        with self._lock:
            self._search = self._search or VectorSearch(self._vectors)
            return self._search

    def embed_query(self, inputs: DemoFields) -> np.ndarray:
        """It is never part of a batch, whose size would change its rounding."""
        return self._embed_cached_query(tuple(format_input_texts(inputs, self.input_fields)))

    def find_neighbors(self, inputs: DemoFields, count: int, row_count: int) -> list[DemoFields]:
        """Return the nearest of the first `row_count` demos, nearest first, without a duplicate of `inputs`."""
        query = self.embed_query(inputs)
        key = compute_duplicate_key(inputs, self.input_fields)
        demos = (self.demos[row] for row in self.build_search().find_nearest(query, count + 1, row_count))
        return [demo for demo in demos if compute_duplicate_key(demo, self.input_fields) != key][:count]

    def dump_state(self, row_count: int) -> dict[str, Any]:
        vectors = self.build_search().vectors[:row_count]
        return {
            "encoder": self.encoder_name,
            "input_fields": self.input_fields,
            "demos": [serialize_object(dict(demo.items())) for demo in self.demos[:row_count]],
            "vectors": base64.b64encode(vectors.astype(STORED_DTYPE).tobytes()).decode(),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], encoder_spec: EncoderSpec | None) -> Self:
        """Raises InputError if the encoder cannot be loaded, or is not the one that computed the vectors."""
        encoder_spec = state["encoder"] if encoder_spec is None else encoder_spec
        if encoder_spec is None:
            raise InputError("The program's encoder was a function, which is not saved. Pass it as encoder=.")
        index = cls(state["demos"], state["input_fields"], encoder_spec)
        vectors = np.frombuffer(base64.b64decode(state["vectors"]), STORED_DTYPE).reshape(len(index.demos), -1)
        index._vectors = vectors.astype(np.float32)
        index._embedded_count = len(vectors)
        probe = index.embed_query(index.demos[0])
        if probe.shape != vectors[0].shape or np.linalg.norm(probe - vectors[0]) > MAX_ENCODER_DISTANCE:
            raise InputError(f"encoder={encoder_spec!r} is not the encoder that the program was compiled with.")
        index.build_search()
        return index

    def __getstate__(self) -> dict[str, Any]:
        self.build_search()  # Once here, rather than in every process that receives a copy.
        local_names = ("_lock", "encoder", "_embed_cached_query")
        return {name: value for name, value in vars(self).items() if name not in local_names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def _embed_texts(self, rows: Sequence[Sequence[str]]) -> np.ndarray:
        """Return unit vectors. Fields are embedded separately, so that a long context cannot truncate the question."""
        texts_by_row = [texts or [""] for texts in rows]
        distinct_texts = list(dict.fromkeys(text for texts in texts_by_row for text in texts))
        vectors = dict(zip(distinct_texts, _normalize(self.encoder.encode_batch(distinct_texts)), strict=True))
        return _normalize(np.array([sum(vectors[text] for text in texts) for texts in texts_by_row], np.float32))


def format_input_texts(inputs: DemoFields, input_fields: Sequence[str]) -> list[str]:
    """Return the texts to embed, in which media are placeholders."""
    values = (inputs.get(name) for name in input_fields)
    texts = (_format_value(value, media_placeholders=True) for value in values if value is not None)
    return [text[:MAX_FIELD_CHARACTERS] for text in texts]


def compute_duplicate_key(inputs: DemoFields, input_fields: Sequence[str]) -> bytes:
    """Return a key that is equal for inputs that differ only in case and whitespace."""
    texts = (_format_value(inputs.get(name), media_placeholders=False) for name in input_fields)
    normalized_text = "\n".join(" ".join(text.casefold().split()) for text in texts)
    return hashlib.sha256(normalized_text.encode()).digest()


def _format_value(value: Any, media_placeholders: bool) -> str:
    data = to_json_data(value, media_placeholders=media_placeholders)
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.divide(vectors, norms, out=np.zeros_like(vectors), where=norms > 0)
