"""One forward pass of a transformers model over several sequences of any lengths, with no padding.

The new tokens of all sequences are packed into one row, so the weights are read from memory once for all of them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from dspy_hbbops.local_model.attention import SequenceCache, compute_packed_attention, group_sequences
from dspy_hbbops.local_model.linear import Int8Linear, PrepackedLinear, replace_linear_layers
from dspy_hbbops.surrogates.model_loading import disable_loading_progress

ATTENTION_NAME = "dspy_hbbops_packed"
SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention"}


class PackedModel:
    """Raises ValueError for an unsupported model or dtype, and OSError if the files cannot be loaded."""

    def __init__(self, name: str, device: str | None, dtype: str | None) -> None:
        self.device = _select_device(device, dtype)
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        if not self.tokenizer.chat_template:
            raise ValueError("it has no chat template. Choose an instruction-tuned model.")
        self._model = _load_model(name, self.device, dtype)
        self.context_window: int = self._model.config.max_position_embeddings
        eos_tokens = self._model.generation_config.eos_token_id
        self.end_tokens = {self.tokenizer.eos_token_id}
        self.end_tokens.update(eos_tokens if isinstance(eos_tokens, list) else [eos_tokens])

    @torch.inference_mode()
    def forward(self, caches: Sequence[SequenceCache], new_tokens: Sequence[Sequence[int]]) -> torch.Tensor:
        """Extend each cache by its new tokens, and return next-token logits [sequences, vocabulary] on the CPU."""
        token_counts = list(map(len, new_tokens))
        positions = [
            position
            for cache, token_count in zip(caches, token_counts, strict=True)
            for position in range(cache.length, cache.length + token_count)
        ]
        output = self._model(
            input_ids=torch.tensor([[token for tokens in new_tokens for token in tokens]], device=self.device),
            position_ids=torch.tensor([positions], device=self.device),
            logits_to_keep=torch.tensor(token_counts, device=self.device).cumsum(0) - 1,
            use_cache=False,
            attention_groups=group_sequences(caches, token_counts),
        )
        for cache, token_count in zip(caches, token_counts, strict=True):
            cache.length += token_count
        return output.logits[0].float().cpu()


def _select_device(device: str | None, dtype: str | None) -> torch.device:
    if dtype != "int8":
        return torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if device not in (None, "cpu") or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        raise ValueError(f"dtype='int8' requires an x86 CPU with AVX2, got device={device!r}. Set dtype=None.")
    return torch.device("cpu")


def _load_model(name: str, device: torch.device, dtype: str | None) -> Any:
    supports_bfloat16 = _supports_native_bfloat16(device)
    dtype = dtype or ("bfloat16" if supports_bfloat16 else "float32")
    # Quantizing from the checkpoint's own dtype needs no float32 copy of the whole model.
    model = _load_weights(name, "auto" if dtype == "int8" else dtype)
    layer_types = set(getattr(model.config, "layer_types", None) or ())
    if not model.is_backend_compatible() or layer_types - SUPPORTED_LAYER_TYPES:
        raise ValueError("only models with full or sliding-window attention layers, such as Llama, are supported.")
    can_prepack = dtype == "float32" or (dtype == "bfloat16" and supports_bfloat16)
    if dtype == "int8":
        replace_linear_layers(model, Int8Linear)
        model.float()
    elif device.type == "cpu" and can_prepack and torch.backends.mkldnn.is_available():
        replace_linear_layers(model, PrepackedLinear)
    return model.to(device)


def _load_weights(name: str, dtype: str) -> Any:
    AttentionInterface.register(ATTENTION_NAME, compute_packed_attention)
    with disable_loading_progress():
        return AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=ATTENTION_NAME)


def _supports_native_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
