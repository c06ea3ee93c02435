"""Predictors that retrieve their demos for each input."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import dspy

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.surrogates.encoders import EncoderSpec
from dspy_hbbops.teleprompt.demo_index import DemoFields, DemoIndex
from dspy_hbbops.teleprompt.prompt_tokens import estimate_demo_tokens

RETRIEVAL_FORMAT_VERSION = 1
RETRIEVAL_KEY = "retrieval"
# DSPy rejects an unknown name among a predictor's "fields" and quotes it, which makes its `load` raise this text.
LOAD_GUARD = "dspy.Module.load cannot restore this program. Use dspy_hbbops.load_program(path, student)"


@dataclass(frozen=True, eq=False)
class DemoRetriever:
    """Selects the demos for one call of a predictor.

    Attributes:
        demo_count: The number of demos to retrieve.
        max_tokens: The limit on their estimated tokens together.
        row_count: Only this many of the index's demos are eligible. The others may be in use for scoring.
    """

    index: DemoIndex
    signature: type[dspy.Signature]
    demo_count: int
    max_tokens: int
    row_count: int

    def __call__(self, inputs: Mapping[str, Any]) -> list[DemoFields]:
        """Return the demos with the nearest last, next to the input."""
        demos = []
        remaining_tokens = self.max_tokens
        for demo in self.index.find_neighbors(inputs, self.demo_count, self.row_count):
            token_count = estimate_demo_tokens(self.signature, demo)
            if token_count <= remaining_tokens:
                demos.append(demo)
                remaining_tokens -= token_count
        return demos[::-1]

    def dump_state(self) -> dict[str, Any]:
        return {
            "format_version": RETRIEVAL_FORMAT_VERSION,
            "demo_count": self.demo_count,
            "max_tokens": self.max_tokens,
            **self.index.dump_state(self.row_count),
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], signature: type[dspy.Signature], encoder: EncoderSpec | None) -> Self:
        if state["format_version"] != RETRIEVAL_FORMAT_VERSION:
            raise InputError(
                f"The saved retrieval has format_version={state['format_version']!r}, and this release reads "
                f"{RETRIEVAL_FORMAT_VERSION}. Upgrade dspy-hbbops."
            )
        index = DemoIndex.from_state(state, encoder)
        return cls(index, signature, state["demo_count"], state["max_tokens"], row_count=len(index.demos))

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # BestOfN and Refine copy their module on every call.


class _RetrievalMixin:
    """Retrieved demos follow the predictor's fixed demos. An explicit `demos=` in a call replaces both."""

    predictor_class: type
    demos: list[Any]
    demo_retriever: DemoRetriever

    def _forward_preprocess(self, kwargs: dict[str, Any]) -> Any:
        # Both `forward` and `aforward` start here, after a subclass has had its turn to change the inputs.
        if "demos" not in kwargs:
            kwargs["demos"] = [*self.demos, *self.demo_retriever(kwargs)]
        return super()._forward_preprocess(kwargs)  # type: ignore[misc]

    def dump_state(self, json_mode: bool = True) -> dict[str, Any]:
        state = super().dump_state(json_mode=json_mode)  # type: ignore[misc]
        fields = {**state.get("fields", {}), LOAD_GUARD: {}}
        return {**state, "fields": fields, RETRIEVAL_KEY: self.demo_retriever.dump_state()}

    def load_state(self, state: dict[str, Any], **options: Any) -> Any:
        predictor = super().load_state(state, **options)  # type: ignore[misc]
        set_retriever(self, None)
        return predictor

    def reset(self) -> None:
        super().reset()  # type: ignore[misc]
        set_retriever(self, None)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _create_retrieving_predictor, (self.predictor_class,), self.__getstate__()


def get_retriever(predictor: dspy.Predict) -> DemoRetriever | None:
    return predictor.demo_retriever if isinstance(predictor, _RetrievalMixin) else None


def set_retriever(predictor: dspy.Predict, retriever: DemoRetriever | None) -> None:
    """Change the predictor in place, so that every reference to it inside a program stays valid."""
    if isinstance(predictor, _RetrievalMixin):
        del predictor.demo_retriever
        predictor.__class__ = predictor.predictor_class
    if retriever is not None:
        predictor_class: type = type(predictor)
        predictor.__class__ = _get_retrieving_class(predictor_class)
        predictor.demo_retriever = retriever


def remove_load_guard(predictor_state: dict[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in predictor_state.get("fields", {}).items() if name != LOAD_GUARD}
    return {**predictor_state, "fields": fields}


@functools.cache
def _get_retrieving_class(predictor_class: type) -> type:
    attributes = {"predictor_class": predictor_class, "__module__": __name__}
    return type(f"Retrieving{predictor_class.__name__}", (_RetrievalMixin, predictor_class), attributes)


def _create_retrieving_predictor(predictor_class: type) -> Any:
    return object.__new__(_get_retrieving_class(predictor_class))
