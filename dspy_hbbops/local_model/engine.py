"""A `dspy.LM` that runs a transformers model in this process, with no key and no server."""

from __future__ import annotations

import asyncio
import functools
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import dspy
from dspy import lm15

from dspy_hbbops.local_model.reply import Reply
from dspy_hbbops.surrogates.model_loading import MODEL_LOADING_LOCK

if TYPE_CHECKING:
    from dspy_hbbops.local_model.decoding import Decoder

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

_decoders: dict[LocalEngine, Decoder] = {}


def local_lm(
    name: str = DEFAULT_MODEL,
    *,
    max_tokens: int = 256,
    device: str | None = None,
    dtype: str | None = None,
    **lm_kwargs: Any,
) -> dspy.LM:
    """Return an LM for a chat model on the Hugging Face hub or in a directory. Its weights load on the first call.

    Args:
        name: A hub id or a directory.
        max_tokens: The maximum number of tokens that the model samples in one reply.
        device: A torch device. By default a GPU if there is one.
        dtype: A torch dtype's name, or "int8" for approximate and faster arithmetic on an x86 CPU. By default
            "bfloat16" where the hardware supports it natively, else "float32".
        **lm_kwargs: Passed to `dspy.LM`. Without a `temperature`, decoding is greedy.

    Returns:
        The LM. A model that cannot be loaded raises DSPy's `LMConfigurationError` on the first call.
    """
    engine = LocalEngine(name, device, dtype)
    async_engine = AsyncLocalEngine(engine)
    return dspy.LM(f"local/{name}", engine=engine, async_engine=async_engine, max_tokens=max_tokens, **lm_kwargs)


@dataclass(frozen=True)
class LocalEngine:
    """Holds only the model's name, so that copies and pickles are small and share the process's one set of weights."""

    name: str
    device: str | None = None
    dtype: str | None = None

    # DSPy reads these two to decide whether JSONAdapter sends its schema.
    supports_response_schema: ClassVar[bool] = True
    supported_params: ClassVar[frozenset[str]] = frozenset({"response_format"})

    @property
    def context_window(self) -> int | None:
        """The model's maximum number of tokens, read without its weights. None if the model cannot be loaded."""
        return _read_context_window(self.name)

    def complete(self, request: lm15.Request) -> lm15.Response:
        chat = _create_chat(request)
        decoder = _load_decoder(self)
        prompt, prefix_length = _tokenize_chat(decoder.tokenizer, chat)
        reply = Reply(decoder.tokenizer, decoder.end_tokens, request.config)
        if len(prompt) + reply.forced_token_count >= decoder.context_window:
            raise lm15.ContextLengthError(
                f"The prompt has {len(prompt):,} tokens, and the context window of {self.name} is "
                f"{decoder.context_window:,} tokens, including the reply."
            )
        decoder.generate(reply, prompt, prefix_length)
        return lm15.Response(
            id=None,
            model=request.model,
            message=lm15.Message.assistant(reply.text),
            finish_reason="stop" if reply.is_complete else "length",
            usage=lm15.Usage(
                input_tokens=len(prompt) + reply.forced_token_count, output_tokens=reply.sampled_token_count
            ),
        )

    def dump_state(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> LocalEngine:
        return cls(**state)

    def __deepcopy__(self, memo: dict[int, Any]) -> LocalEngine:
        return self


@dataclass(frozen=True)
class AsyncLocalEngine:
    """Serves `acall` by waiting for `engine` in a thread."""

    engine: LocalEngine

    async def complete(self, request: lm15.Request) -> lm15.Response:
        return await asyncio.to_thread(self.engine.complete, request)

    def dump_state(self) -> dict[str, Any]:
        return self.engine.dump_state()

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> AsyncLocalEngine:
        return cls(LocalEngine.load_state(state))


def _load_decoder(engine: LocalEngine) -> Decoder:
    """Once the model is loaded, a call takes no lock, so it does not wait while the encoder loads."""
    if engine not in _decoders:
        with MODEL_LOADING_LOCK:
            if engine not in _decoders:
                _decoders[engine] = _create_decoder(engine)
    return _decoders[engine]


def _create_decoder(engine: LocalEngine) -> Decoder:
    from dspy_hbbops.local_model.decoding import Decoder
    from dspy_hbbops.local_model.packed_model import PackedModel

    try:
        return Decoder(PackedModel(engine.name, engine.device, engine.dtype))
    except (OSError, ValueError) as error:
        raise lm15.ConfigurationError(f"Cannot load the local model {engine.name}: {error}") from error


@functools.cache
def _read_context_window(name: str) -> int | None:
    with MODEL_LOADING_LOCK:
        from transformers import AutoConfig

        try:
            return getattr(AutoConfig.from_pretrained(name), "max_position_embeddings", None)
        except (OSError, ValueError):
            return None  # The first call reports the cause.


def _create_chat(request: lm15.Request) -> list[dict[str, str]]:
    if request.tools:
        raise lm15.UnsupportedFeatureError("The local model has no native tool calls.")
    turns = [(message.role, message.parts) for message in request.messages]
    if request.system:
        turns.insert(0, ("system", lm15.Message.user(request.system).parts))
    if any(part.type != "text" for _, parts in turns for part in parts):
        raise lm15.UnsupportedFeatureError("The local model accepts only text.")
    return [
        {"role": "system" if role == "developer" else role, "content": "".join(part.text for part in parts)}
        for role, parts in turns
    ]


def _tokenize_chat(tokenizer: Any, chat: list[dict[str, str]]) -> tuple[list[int], int]:
    """Return the prompt's tokens, and how many come before the last message: the instruction and the demos."""
    # Models such as SmolLM3 and Qwen3 would otherwise spend max_tokens on reasoning. Other templates ignore this.
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    encoding = tokenizer(text, add_special_tokens=False, verbose=False)
    last_message_start = max(text.rfind(chat[-1]["content"].strip()), 0)
    return encoding["input_ids"], encoding.char_to_token(last_message_start) or 0
