"""Attention over a packed row of sequences, each with its own keys and values after a shared prefix.

Shapes:
    query: [1, heads, new tokens, head size]
    key, value: [1, key-value heads, new tokens, head size]
    key_values: [2, key-value heads, tokens, head size], the keys stacked on the values
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from dspy import lm15

KeyValuesByLayer = dict[int, torch.Tensor]

PREFIX_SEQUENCE_ID = -1


@dataclass
class SequenceCache:
    """The keys and values of the `length` tokens of one sequence that the model has processed."""

    length: int = 0
    prefix: KeyValuesByLayer = field(default_factory=dict)  # Shared between sequences, and never modified.
    suffix: KeyValuesByLayer = field(default_factory=dict)

    @property
    def prefix_length(self) -> int:
        return self.prefix[0].shape[2] if self.prefix else 0

    def append_key_values(self, layer: int, key_values: torch.Tensor) -> None:
        previous = [self.suffix[layer]] if layer in self.suffix else []
        self.suffix[layer] = torch.cat([*previous, key_values], dim=2)

    def merge_key_values(self) -> KeyValuesByLayer:
        parts = [part for part in (self.prefix, self.suffix) if part]
        return {layer: torch.cat([part[layer] for part in parts], dim=2) for layer in self.suffix or self.prefix}


class AttentionGroup:
    """Adjacent sequences of the packed row with one prefix, whose keys and values are read once for all of them."""

    def __init__(self, cache: SequenceCache, token_count: int) -> None:
        self.caches = [cache]
        self.token_counts = [token_count]
        self._masks: dict[int | None, torch.Tensor] = {}

    def can_add_sequence(self, cache: SequenceCache, token_count: int) -> bool:
        """Every query is multiplied by all the group's suffixes, so together they must not outgrow the prefix."""
        if cache.prefix is not self.caches[0].prefix:
            return False
        suffix_length = sum(member.length - cache.prefix_length for member in [*self.caches, cache])
        return suffix_length + sum(self.token_counts) + token_count <= cache.prefix_length

    def add_sequence(self, cache: SequenceCache, token_count: int) -> None:
        self.caches.append(cache)
        self.token_counts.append(token_count)

    def compute_output(
        self, layer: int, query: torch.Tensor, key_values: torch.Tensor, scale: float | None, window: int | None
    ) -> torch.Tensor:
        """Cache the new `key_values`, and return the output of shape [1, new tokens, heads, head size]."""
        for cache, new_key_values in zip(self.caches, key_values.split(self.token_counts, dim=2), strict=True):
            cache.append_key_values(layer, new_key_values)
        prefix = [self.caches[0].prefix[layer]] if self.caches[0].prefix else []
        keys, values = torch.cat([*prefix, *(cache.suffix[layer] for cache in self.caches)], dim=2).split(1)
        # Heads that share keys are stacked as extra rows, which is several times faster on a CPU than `enable_gqa`.
        rows = query.reshape(1, keys.shape[1], -1, query.shape[-1])
        if window not in self._masks:
            heads_per_key = query.shape[1] // keys.shape[1]
            self._masks[window] = self._create_mask(window).repeat(heads_per_key, 1).to(query)
        output = torch.nn.functional.scaled_dot_product_attention(rows, keys, values, self._masks[window], scale=scale)
        return output.reshape(query.shape).transpose(1, 2)

    def _create_mask(self, window: int | None) -> torch.Tensor:
        """Return the additive mask of shape [new tokens, tokens]."""
        prefix_length = self.caches[0].prefix_length
        key_tokens = [_label_positions(PREFIX_SEQUENCE_ID, 0, prefix_length)]
        query_tokens = []
        for sequence_id, (cache, token_count) in enumerate(zip(self.caches, self.token_counts, strict=True)):
            key_tokens.append(_label_positions(sequence_id, prefix_length, cache.length + token_count))
            query_tokens.append(_label_positions(sequence_id, cache.length, cache.length + token_count))
        key_ids, key_positions = torch.cat(key_tokens, dim=1)
        query_ids, query_positions = torch.cat(query_tokens, dim=1)[:, :, None]
        distances = query_positions - key_positions
        is_visible = ((key_ids == query_ids) | (key_ids == PREFIX_SEQUENCE_ID)) & (distances >= 0)
        if window:
            is_visible &= distances < window
        return torch.where(is_visible, 0.0, -torch.inf)


def group_sequences(caches: Sequence[SequenceCache], token_counts: Sequence[int]) -> list[AttentionGroup]:
    groups: list[AttentionGroup] = []
    for cache, token_count in zip(caches, token_counts, strict=True):
        if groups and groups[-1].can_add_sequence(cache, token_count):
            groups[-1].add_sequence(cache, token_count)
        else:
            groups.append(AttentionGroup(cache, token_count))
    return groups


def compute_packed_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    attention_groups: list[AttentionGroup],
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """The function that `transformers.AttentionInterface` calls in each layer."""
    if options.get("s_aux") is not None or options.get("softcap") is not None:
        raise lm15.UnsupportedFeatureError("The local model supports neither attention sinks nor soft-capping.")
    sizes = [sum(group.token_counts) for group in attention_groups]
    parts = zip(attention_groups, query.split(sizes, dim=2), torch.cat([key, value]).split(sizes, dim=2), strict=True)
    outputs = [
        group.compute_output(module.layer_idx, group_query, key_values, scale=scaling, window=sliding_window)
        for group, group_query, key_values in parts
    ]
    return torch.cat(outputs, dim=1), None


def _label_positions(sequence_id: int, start: int, stop: int) -> torch.Tensor:
    """Return shape [2, stop - start]: a row of `sequence_id` above the positions."""
    positions = torch.arange(start, stop)
    return torch.stack([torch.full_like(positions, sequence_id), positions])
