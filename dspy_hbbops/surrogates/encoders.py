"""Embedding texts, such as instructions and demos, as vectors."""

import functools
import math
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dspy_hbbops.core.child_process import ChildProcess
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.surrogates.model_loading import MODEL_LOADING_LOCK, disable_loading_progress

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# Few enough characters to fit a 256-token encoder, for most scripts.
CHUNK_CHARACTERS = 600
MAX_CHUNKS = 16
HUB_TIMEOUT_SECONDS = 3
PROBE_TEXTS = ("a first text shows whether the encoder works", "before any call is paid for")

EncoderSpec = str | Path | Callable[[list[str]], Any]

# Neither Hugging Face's tokenizers nor a user's function can be assumed to be thread-safe.
_encode_lock = threading.RLock()
_model_process = ChildProcess()


class Encoder:
    """A validated text encoder.

    Args:
        spec: A sentence-transformers model name, a directory, or a function from a list of texts to their vectors.
        in_child_process: Run a model in a child process, unless this one has imported sentence-transformers.

    Raises:
        InputError: If the model cannot be loaded, or does not return one finite vector for each text.
    """

    def __init__(self, spec: EncoderSpec = DEFAULT_ENCODER, in_child_process: bool = False) -> None:
        if isinstance(spec, str | Path):
            if in_child_process and "sentence_transformers" not in sys.modules:
                spec = functools.partial(_model_process.call_function, _encode_with_model, str(spec))
                spec([""])  # Loads the model outside `_encode_lock`, which a stalled download must not hold.
            else:
                spec = _get_model(str(spec))
        self._encode = getattr(spec, "encode", spec)
        if not callable(self._encode):
            raise InputError(
                f"encoder must be a model name, a directory or a function of a list of texts, got {spec!r}."
            )
        self._cached_vectors: dict[str, np.ndarray] = {}
        self.dimension: int = self.encode_batch(PROBE_TEXTS).shape[1]

    def encode_batch(self, texts: Sequence[str]) -> np.ndarray:
        """Return shape [texts, dimension], with no chunking and no cache."""
        with _encode_lock:
            vectors = np.asarray(self._encode(list(texts)), dtype=float)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not np.isfinite(vectors).all():
            raise InputError(
                f"The encoder must return one finite vector for each text; for {len(texts)} texts it returned "
                f"an array of shape {vectors.shape}."
            )
        return vectors

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        return self.embed_sequences([[text] for text in texts])

    def embed_sequences(self, sequences: Sequence[Sequence[str]]) -> np.ndarray:
        """Return one vector for each list of texts, such as a demo set. Each distinct chunk is encoded once.

        Texts are encoded separately, in chunks, so that the encoder's length limit cannot truncate the later ones.
        They are averaged with weights that increase along the list, so that two orders of one set differ.
        """
        chunked_sequences = [[_split_into_chunks(text) for text in texts or [""]] for texts in sequences]
        self._cache_vectors([chunk for texts in chunked_sequences for chunks in texts for chunk in chunks])
        rows = []
        for texts in chunked_sequences:
            vectors = [np.mean([self._cached_vectors[chunk] for chunk in chunks], axis=0) for chunks in texts]
            rows.append(np.average(vectors, axis=0, weights=np.linspace(1, 2, len(vectors))))
        return np.array(rows)

    def _cache_vectors(self, texts: list[str]) -> None:
        if new_texts := [text for text in dict.fromkeys(texts) if text not in self._cached_vectors]:
            self._cached_vectors.update(zip(new_texts, self.encode_batch(new_texts), strict=True))


def _split_into_chunks(text: str) -> list[str]:
    starts = range(0, len(text) or 1, CHUNK_CHARACTERS)
    stride = math.ceil(len(starts) / MAX_CHUNKS)
    return [text[start : start + CHUNK_CHARACTERS] for start in starts[::stride]]


def _encode_with_model(name: str, texts: list[str]) -> np.ndarray:
    return _get_model(name)(texts)


def _get_model(name: str) -> Callable[[list[str]], Any]:
    with MODEL_LOADING_LOCK:
        return _load_model(name)


@functools.lru_cache(maxsize=2)
def _load_model(name: str) -> Callable[[list[str]], Any]:
    from sentence_transformers import SentenceTransformer

    # SentenceTransformer selects a GPU if there is one.
    with disable_loading_progress():
        try:
            model = SentenceTransformer(name, local_files_only=True)
        except Exception:  # A partial download fails in many ways.
            try:
                _check_hub_connection(name)
                model = SentenceTransformer(name)
            except Exception as error:
                raise InputError(f"Cannot load encoder={name!r}: {error}") from error
    return functools.partial(model.encode, show_progress_bar=False)


def _check_hub_connection(name: str) -> None:
    """Raise at once without a network, where the hub client would retry each file for half a minute."""
    from huggingface_hub import constants, get_session

    if not Path(name).is_absolute() and not Path(name).exists():
        get_session().head(constants.ENDPOINT, timeout=HUB_TIMEOUT_SECONDS, follow_redirects=False)
