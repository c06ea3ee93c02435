"""Loading the encoder and embedding the demos while the search runs."""

import math
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress

from dspy_hbbops.core.budget import Budget
from dspy_hbbops.runtime.dispatcher import SearchStopped
from dspy_hbbops.runtime.failures import format_error
from dspy_hbbops.surrogates.encoders import Encoder
from dspy_hbbops.teleprompt.demo_index import DemoIndex
from dspy_hbbops.teleprompt.inputs import CompileInputs

ENCODER_TIMEOUT_SECONDS = 60
# The race starts with the first validation examples, and usually ends within this many.
MAX_PREFETCHED_QUERIES = 64


class EmbeddingError(Exception):
    """The encoder failed or did not load in time."""


class BackgroundEmbedding:
    def __init__(self, inputs: CompileInputs, indexes: Sequence[DemoIndex], budget: Budget) -> None:
        self._inputs = inputs
        self._indexes = indexes
        self._budget = budget
        self._encoder_future: Future[None] = Future()
        self._stop_event = threading.Event()
        # A daemon thread, because an executor would keep the process alive until a stalled download ends.
        self._thread = threading.Thread(target=self._embed_demos, name="retrieval-index", daemon=True)

    def start_thread(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def stop_thread(self) -> None:
        self._stop_event.set()

    def finish_indexes(self) -> None:
        """Embed the remaining demos in the calling thread. Raises EmbeddingError, or SearchStopped at a limit."""
        self._raise_if_limit_exceeded()
        self.stop_thread()
        self.start_thread()
        timeout = min(ENCODER_TIMEOUT_SECONDS, (self._budget.max_seconds or math.inf) - self._budget.seconds)
        try:
            self._encoder_future.result(timeout)
            for index in self._indexes:
                index.build_search(self._inputs.settings.progress, before_batch=self._raise_if_limit_exceeded)
        except SearchStopped:
            raise
        except Exception as error:
            if not self._encoder_future.done():
                raise EmbeddingError(f"the encoder took over {timeout:.0f} s to load") from None
            raise EmbeddingError(f"the encoder failed: {format_error(error, self._inputs.models.secrets)}") from None

    def _raise_if_limit_exceeded(self) -> None:
        if limit := self._budget.get_exceeded_limit():
            raise SearchStopped(limit)

    def _embed_demos(self) -> None:
        try:
            encoder = Encoder(self._inputs.settings.encoder, in_child_process=True)
        except Exception as error:
            self._encoder_future.set_exception(error)
            return
        for index in self._indexes:
            index.encoder = encoder
        self._encoder_future.set_result(None)
        with suppress(Exception):  # `finish_indexes` repeats the failed batch and reports the error.
            for index in self._indexes:
                while not self._stop_event.is_set() and index.embed_next_batch():
                    pass
            self._prefetch_queries()

    def _prefetch_queries(self) -> None:
        """Otherwise the race's concurrent calls would wait for the encoder one after another."""
        for example_index in range(min(self._inputs.n_examples, MAX_PREFETCHED_QUERIES)):
            example = self._inputs.data.get_validation_example(example_index)
            for index in self._indexes:
                if not self._stop_event.is_set() and all(name in example for name in index.input_fields):
                    index.embed_query(example)
