"""A score that is no per-example mean, computed from journaled predictions."""

import math
from collections.abc import Iterable, Sequence

import dspy
import numpy as np

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.errors import ScoringError
from dspy_hbbops.core.history import History, Measurement
from dspy_hbbops.core.outcome import Outcome, parse_score
from dspy_hbbops.core.search_state import SearchState
from dspy_hbbops.core.statistics import PairedComparison, compute_bootstrap_interval
from dspy_hbbops.reporting.run_report import DatasetScores
from dspy_hbbops.runtime.failures import format_error
from dspy_hbbops.teleprompt.copying import Copier
from dspy_hbbops.teleprompt.inputs import CompileInputs
from dspy_hbbops.teleprompt.traces import decode_prediction


class DatasetMetric:
    """Calls the user's function. A ValueError or a NaN means that it is undefined on a sample, as AUC on one class."""

    def __init__(self, inputs: CompileInputs) -> None:
        assert inputs.settings.dataset_metric is not None
        self._function = inputs.settings.dataset_metric
        self._inputs = inputs
        predictors = inputs.student.predictors.values()
        self._output_fields = [field for predictor in predictors for field in predictor.signature.output_fields]

    def score_sample(self, history: History, candidate: Candidate, example_indices: Sequence[int]) -> float:
        outcomes = history.evaluations[candidate]
        return self.score_outcomes(example_indices, [outcomes[index] for index in example_indices])

    def score_outcomes(self, example_indices: Sequence[int], outcomes: Sequence[Outcome]) -> float:
        """Return the value on these validation examples, or -inf if it is undefined."""
        examples = _copy_examples(map(self._inputs.data.get_validation_example, example_indices))
        return self._compute_value(examples, list(map(self._decode_prediction, outcomes)))

    def score_finalists(self, state: SearchState) -> DatasetScores:
        """Return the value of each candidate that has the winner's prefix."""
        history = state.history
        length = history.get_prefix_length(state.winner)
        finalists = [item for item in history.evaluations if length and history.get_prefix_length(item) >= length]
        values = {candidate: self.score_sample(history, candidate, range(length)) for candidate in finalists}
        name = getattr(self._function, "__name__", type(self._function).__name__)
        return DatasetScores(
            name, {item: Measurement(value, length) for item, value in values.items() if value > -math.inf}
        )

    def compare(
        self, examples: Sequence[dspy.Example], winner_outcomes: Sequence[Outcome], original_outcomes: Sequence[Outcome]
    ) -> PairedComparison | None:
        """Return both values with a paired bootstrap interval, or None if the metric is undefined on `examples`."""
        examples = _copy_examples(examples)
        winner_predictions = list(map(self._decode_prediction, winner_outcomes))
        original_predictions = list(map(self._decode_prediction, original_outcomes))
        winner_value = self._compute_value(examples, winner_predictions)
        original_value = self._compute_value(examples, original_predictions)
        if -math.inf in (winner_value, original_value):
            return None

        def compute_difference(indices: np.ndarray) -> float:
            sample = [examples[index] for index in indices]
            winner_sample_value = self._compute_value(sample, [winner_predictions[index] for index in indices])
            return winner_sample_value - self._compute_value(sample, [original_predictions[index] for index in indices])

        difference = compute_bootstrap_interval(compute_difference, len(examples), self._inputs.settings.seed)
        return PairedComparison(winner_value, original_value, difference, len(examples))

    def _decode_prediction(self, outcome: Outcome) -> dspy.Prediction:
        if isinstance(outcome.detail, dict) and "prediction" in outcome.detail:
            return decode_prediction(outcome.detail, self._inputs.student.predictors)
        # An empty string is a wrong label that scikit-learn's metrics accept, unlike None.
        return dspy.Prediction(**dict.fromkeys(self._output_fields, ""))

    def _compute_value(self, examples: list[dspy.Example], predictions: list[dspy.Prediction]) -> float:
        try:
            value = self._function(examples, predictions)
            return -math.inf if isinstance(value, float) and math.isnan(value) else parse_score(value)
        except (ValueError, ZeroDivisionError):
            return -math.inf
        except Exception as error:
            message = format_error(error, self._inputs.models.secrets)
            raise ScoringError(f"dataset_metric failed on {len(examples):,} examples: {message}") from None


def _copy_examples(examples: Iterable[dspy.Example]) -> list[dspy.Example]:
    """What the function changes in an example's values must not reach later calls."""
    return [Copier().copy_value(example) for example in examples]
