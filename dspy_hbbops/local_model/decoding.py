"""Continuous batching for the local model: calls from any thread join a running batch and reuse cached prefixes."""

import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import NamedTuple

import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from dspy_hbbops.local_model.attention import KeyValuesByLayer, SequenceCache
from dspy_hbbops.local_model.packed_model import PackedModel
from dspy_hbbops.local_model.reply import Reply

MAX_RUNNING_CALLS = 32
MAX_TOKENS_PER_STEP = 256  # Enough to keep a CPU busy, and few enough that the activations stay in its cache.
# With 32 demos, one prefix of the default model takes about 100 MB, and a search alternates between dozens of them.
MAX_PREFIX_CACHE_BYTES = 3 * 2**30


class PrefixCache:
    """Keys and values of the most recently used prompt prefixes."""

    def __init__(self, model: PackedModel, max_bytes: int) -> None:
        self._model = model
        self._max_bytes = max_bytes
        self._entries: OrderedDict[tuple[int, ...], KeyValuesByLayer] = OrderedDict()

    @property
    def size_bytes(self) -> int:
        return sum(layer.nbytes for entry in self._entries.values() for layer in entry.values())

    def create_sequence_cache(self, prefix: tuple[int, ...]) -> SequenceCache:
        if prefix not in self._entries:
            self._entries[prefix] = self._compute_key_values(prefix)
            while len(self._entries) > 1 and self.size_bytes > self._max_bytes:
                self._entries.popitem(last=False)
        self._entries.move_to_end(prefix)
        return SequenceCache(len(prefix), self._entries[prefix])

    def _compute_key_values(self, prefix: tuple[int, ...]) -> KeyValuesByLayer:
        # Prompts that differ in their demos still share the field descriptions, and often the instruction.
        matches = ((len(commonprefix([prefix, cached])), cached) for cached in self._entries)  # noqa: RUF071
        common_length, best_match = max(matches, default=(0, ()))
        common_part = {layer: part[:, :, :common_length] for layer, part in self._entries.get(best_match, {}).items()}
        cache = SequenceCache(common_length, common_part)
        while cache.length < len(prefix):
            self._model.forward([cache], [prefix[cache.length : cache.length + MAX_TOKENS_PER_STEP]])
        return cache.merge_key_values()


@dataclass(eq=False)
class _Call:
    reply: Reply
    prefix: tuple[int, ...]
    pending_tokens: list[int]
    generator: torch.Generator
    cache: SequenceCache | None = None
    error: BaseException | None = None
    finished: threading.Event = field(default_factory=threading.Event)


class _BatchItem(NamedTuple):
    call: _Call
    cache: SequenceCache
    tokens: list[int]


class Decoder:
    def __init__(self, model: PackedModel) -> None:
        self.tokenizer = model.tokenizer
        self.end_tokens = model.end_tokens
        self.context_window = model.context_window
        self._model = model
        self._prefix_cache = PrefixCache(model, MAX_PREFIX_CACHE_BYTES)
        self._generator = torch.Generator().manual_seed(0)
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="local-lm")
        self._lock = threading.Lock()
        self._calls: list[_Call] = []  # Not empty exactly while a step is scheduled or running.

    def generate(self, reply: Reply, prompt: list[int], prefix_length: int) -> None:
        """Block until `reply` is finished. The first `prefix_length` tokens of `prompt` are cached for later calls."""
        seed = reply.config.seed
        call = _Call(
            reply=reply,
            prefix=tuple(prompt[:prefix_length]),
            pending_tokens=prompt[prefix_length:] + reply.opening_tokens,
            generator=self._generator if seed is None else torch.Generator().manual_seed(seed),
        )
        try:
            with self._lock:
                self._calls.append(call)
                if len(self._calls) == 1:
                    self._schedule_step()
            call.finished.wait()
        finally:
            call.finished.set()  # After Ctrl-C, this removes the call from the batch.
        if call.error:
            raise call.error

    def _schedule_step(self) -> None:
        # One job a step, not one loop: an exiting interpreter refuses the next job, so it waits for one step at most.
        try:
            self._executor.submit(self._run_step)
        except RuntimeError as error:
            _fail_calls(self._calls, error)
            self._calls = []

    def _run_step(self) -> None:
        with self._lock:
            running_calls = self._calls[:MAX_RUNNING_CALLS]
        try:
            if batch := self._create_batch(running_calls):
                self._run_batch(batch)
        except BaseException as error:
            _fail_calls(running_calls, error)
        with self._lock:
            self._calls = [call for call in self._calls if not call.finished.is_set()]
            if self._calls:
                self._schedule_step()

    def _create_batch(self, calls: list[_Call]) -> list[_BatchItem]:
        token_budget = MAX_TOKENS_PER_STEP
        batch = []
        for call in calls:
            if token_budget and not call.finished.is_set():
                call.cache = call.cache or self._prefix_cache.create_sequence_cache(call.prefix)
                tokens = call.pending_tokens[:token_budget]
                del call.pending_tokens[:token_budget]
                token_budget -= len(tokens)
                batch.append(_BatchItem(call, call.cache, tokens))
        # Only adjacent sequences share their attention to a prefix.
        return sorted(batch, key=lambda item: item.call.prefix)

    def _run_batch(self, batch: list[_BatchItem]) -> None:
        batch_logits = self._model.forward([item.cache for item in batch], [item.tokens for item in batch])
        for (call, cache, _), logits in zip(batch, batch_logits, strict=True):
            if call.pending_tokens:
                continue
            reply = call.reply
            call.pending_tokens = reply.add_token(_sample_token(logits, reply, call.generator))
            is_context_full = cache.length + len(call.pending_tokens) >= self.context_window
            if reply.is_complete or reply.sampled_token_count == reply.config.max_tokens or is_context_full:
                call.finished.set()


def _fail_calls(calls: list[_Call], error: BaseException) -> None:
    for call in calls:
        if not call.finished.is_set():
            call.error = error
            call.finished.set()


def _sample_token(logits: torch.Tensor, reply: Reply, generator: torch.Generator) -> int:
    config = reply.config
    if allowed_tokens := reply.get_allowed_tokens():
        logits = logits[allowed_tokens]
    if config.temperature:
        warpers = LogitsProcessorList([TemperatureLogitsWarper(float(config.temperature))])
        if config.top_k:
            warpers.append(TopKLogitsWarper(config.top_k))
        if config.top_p is not None:
            warpers.append(TopPLogitsWarper(config.top_p))
        index = int(torch.multinomial(warpers(None, logits[None]).softmax(-1), 1, generator=generator))
    else:
        index = int(logits.numpy().argmax())  # Many times faster than torch's on one thread.
    return allowed_tokens[index] if allowed_tokens else index
