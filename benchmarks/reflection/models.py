"""The local model that the scripts share."""

import argparse

import dspy

from dspy_hbbops import BriefAdapter, local_lm

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
ANSWER_TOKENS = 24
REFLECTION_TOKENS = 400
THREAD_COUNT = 16


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", help="as for local_lm")


def configure_models(arguments: argparse.Namespace) -> dspy.LM:
    """Make the model DSPy's task LM, and return it with a limit that suits reflection."""
    dspy.configure(
        lm=local_lm(arguments.model, max_tokens=ANSWER_TOKENS, dtype=arguments.dtype), adapter=BriefAdapter()
    )
    return local_lm(arguments.model, max_tokens=REFLECTION_TOKENS, dtype=arguments.dtype)
