"""Optuna's multivariate TPE on instruction and demo set indices."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.methods.base import Problem
from dspy_hbbops.methods.baselines.proposers import Observations, Proposer, Selector

MAX_SAMPLING_ATTEMPTS = 10


@dataclass(frozen=True)
class TPEProposer(Proposer):
    """Proposes TPE's next sample.

    TPE often samples a candidate that was already evaluated or is outside the pool. It is then sampled again, and after
    ten attempts the option that matches its last sample on the most axes is proposed.
    """

    def start(self, problem: Problem) -> Selector:
        return _TPEStudy(problem).select_candidate


class _TPEStudy:
    def __init__(self, problem: Problem) -> None:
        import optuna

        self._distributions: dict[str, optuna.distributions.BaseDistribution] = {
            str(axis_index): optuna.distributions.CategoricalDistribution(range(choice_count))
            for axis_index, choice_count in enumerate(problem.space.shape)
        }
        self._added_candidates: set[Candidate] = set()
        sampler = optuna.samplers.TPESampler(seed=int(problem.rng.integers(2**31)), multivariate=True)
        # Drops the "new study" record without changing a log level.
        storage_logger = logging.getLogger("optuna.storages._in_memory")
        reject_all = logging.Filter("no logger has this name")
        storage_logger.addFilter(reject_all)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        storage_logger.removeFilter(reject_all)

    def select_candidate(self, observations: Observations | None, options: Sequence[Candidate]) -> Candidate:
        if observations is None:
            return options[0]
        self._add_observations(observations)
        option_indices = np.array(options)
        for _ in range(MAX_SAMPLING_ATTEMPTS):
            match_counts = np.count_nonzero(option_indices == self._sample_indices(), axis=1)
            if match_counts.max() == len(self._distributions):
                break
        return options[int(match_counts.argmax())]

    def _add_observations(self, observations: Observations) -> None:
        from optuna.trial import create_trial

        for candidate, value in zip(observations.candidates, observations.values, strict=True):
            if candidate not in self._added_candidates:
                self._added_candidates.add(candidate)
                params = dict(zip(self._distributions, candidate, strict=True))
                self._study.add_trial(create_trial(params=params, distributions=self._distributions, value=value))

    def _sample_indices(self) -> list[int]:
        from optuna.trial import TrialState

        trial = self._study.ask(self._distributions)
        # Scores arrive through `_add_observations`, so this only closes the trial.
        self._study.tell(trial, state=TrialState.FAIL)
        return [trial.params[name] for name in self._distributions]
