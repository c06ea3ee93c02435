"""Choosing the candidate and its fidelity together, in the manner of FABOLAS (Klein et al., 2017).

x                 [m, d]   features of the m options; the n observed candidates come first
current_levels    [m]      the number of examples that each has been evaluated on
added_examples    [m, L]   the cost of raising each to each of the L levels
example_noise              the variance of one example's score, in units of the standardized means
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from dspy_hbbops.acquisition.analytic import Query, log_ei
from dspy_hbbops.core.candidate import Candidate
from dspy_hbbops.core.field_validation import normalize_integer_fields, validate_instance
from dspy_hbbops.core.search_state import StopReason
from dspy_hbbops.methods.base import Method, Problem, Search
from dspy_hbbops.methods.baselines.model_proposers import FIT_ERRORS, build_features, log_fit_failure
from dspy_hbbops.methods.baselines.prefix_search import Batches, PrefixSearch
from dspy_hbbops.methods.baselines.proposers import list_candidates, pick_first, propose_and_evaluate
from dspy_hbbops.methods.baselines.schedulers import compute_brackets
from dspy_hbbops.surrogates.features import Features, principal_components
from dspy_hbbops.surrogates.gp import GaussianProcess
from dspy_hbbops.surrogates.posterior import TARGET_DECIMALS, Posterior, standardize
from dspy_hbbops.surrogates.score_model import compute_example_statistics
from dspy_hbbops.surrogates.threads import limit_to_one_thread


@dataclass(frozen=True)
class CostAware(Method):
    """Selects the candidate and the fidelity with the highest expected gain per call under a GP.

    Args:
        surrogate: The GP. An observation's fidelity determines its noise.
        b_min: The minimum number of examples of a trial.
        eta: The ratio between consecutive fidelity levels.
        initial: The number of random candidates that come first.
        rounds: The number of fits over the budget.

    Raises:
        InputError: An argument has the wrong type or is out of range.
    """

    surrogate: GaussianProcess = field(default=GaussianProcess(principal_components))
    b_min: int = 10
    eta: int = 2
    initial: int = 10
    rounds: int = 25

    def __post_init__(self) -> None:
        validate_instance("surrogate", self.surrogate, GaussianProcess, example="parts.GaussianProcess()")
        normalize_integer_fields(self, b_min=1, eta=2, initial=1, rounds=1)

    @property
    def needs_encoder(self) -> bool:
        return True

    def levels(self, n_examples: int, max_calls: int, pool_size: int) -> list[int]:
        return [rung.level for rung in compute_brackets(n_examples, self.b_min, self.eta)[0]]

    def start(self, problem: Problem) -> Search:
        return PrefixSearch(problem, self._generate_batches)

    def _generate_batches(self, search: PrefixSearch) -> Batches:
        problem = search.problem
        levels = self.levels(problem.n_examples, problem.max_calls, problem.space.size)
        features = build_features(problem, self.surrogate.features)
        yield from propose_and_evaluate(search, pick_first, count=self.initial, level=levels[0])
        while True:
            yield from search.wait_for_batches()
            with limit_to_one_thread():
                trials = self._rank_trials(search, features, levels)
            if not trials:
                search.stop_reason = StopReason.POOL_EXHAUSTED
                return
            calls_at_next_fit = problem.calls_left() - problem.max_calls / self.rounds
            has_requested = False
            for candidate, level in trials:
                if problem.calls_left() <= calls_at_next_fit:
                    break
                if level - search.get_requested_level(candidate) <= problem.calls_left():
                    has_requested = True
                    yield from search.evaluate_prefix([candidate], level)
            if not has_requested:
                return

    def _rank_trials(
        self, search: PrefixSearch, features: Features, levels: Sequence[int]
    ) -> list[tuple[Candidate, int]]:
        """Return each promotable candidate with its best level, most valuable first. Updates the incumbent."""
        problem = search.problem
        observed = list(search.requested_levels)
        best = search.incumbent or observed[0]
        options = list(dict.fromkeys(observed + list_candidates(search, best)))
        current_levels = torch.tensor(list(map(search.get_requested_level, options)), dtype=torch.float64)
        added_examples = torch.tensor(levels) - current_levels[:, None]
        try:
            posterior, example_noise = self._predict_scores(search, features(options), features.blocks)
            incumbent_index = int(posterior.mean[: len(observed)].argmax())
            search.incumbent = observed[incumbent_index]
            trial_noise = example_noise / added_examples.clamp_min(1)
            log_gains = _compute_log_gains(posterior, incumbent_index, trial_noise, problem.rng)
        except FIT_ERRORS as error:
            log_fit_failure(error)
            log_gains = torch.zeros_like(added_examples)
        values, level_indices = (log_gains - added_examples.log()).where(added_examples > 0, -torch.inf).max(dim=1)
        order = values.argsort(descending=True, stable=True).tolist()
        return [(options[row], levels[int(level_indices[row])]) for row in order if added_examples[row, -1] > 0]

    def _predict_scores(self, search: PrefixSearch, x: torch.Tensor, blocks: int) -> tuple[Posterior, float]:
        """Return the posterior over the options' scores at full fidelity, and `example_noise`."""
        problem = search.problem
        history = problem.history
        observed = list(search.requested_levels)
        means = [history.get_rank_value(candidate, level) for candidate, level in search.requested_levels.items()]
        # One mean for each candidate cannot separate noise from signal, but the individual scores can.
        _, deviation, _ = compute_example_statistics(history.to_matrix(observed), history.span)
        example_noise = round((deviation / (float(np.std(means)) or deviation)) ** 2, TARGET_DECIMALS)
        counts = torch.tensor(list(search.requested_levels.values()), dtype=torch.float64)
        y = standardize(means)
        # The fidelity is not a feature: good candidates get promoted, so a GP would credit their scores to it.
        model = self.surrogate.fit(x[: len(y)], y, blocks, problem.rng, known_noise=example_noise / counts)
        shared = model.posterior(x)

        # The fitted noise is the part of a candidate's true score that its features do not explain. Without it, a
        # candidate's own scores could not outweigh its neighbors', however many there are.
        nugget = model.get_fitted_noise().detach()
        weights = torch.zeros_like(shared.mean)
        weights[: len(y)] = nugget / model.get_noise().detach()
        residuals = torch.zeros_like(shared.mean)
        residuals[: len(y)] = y - shared.mean[: len(y)]
        variance = ((1 - weights) * shared.deviation).square() + (1 - weights) * nugget
        return Posterior(shared.mean + weights * residuals, variance.sqrt()), example_noise


def _compute_log_gains(
    posterior: Posterior, incumbent_index: int, trial_noise: torch.Tensor, rng: np.random.Generator
) -> torch.Tensor:
    """Return the log of each trial's expected increase of the best prediction. It and `trial_noise` are [m, L]."""
    variance = posterior.deviation[:, None].square()
    update_deviation = variance / (variance + trial_noise).sqrt()
    # Only an observed candidate can be chosen, so a new one that is predicted to lead keeps its positive gap.
    gaps = posterior.mean - posterior.mean[incumbent_index]
    if len(gaps) > 1:
        rival_gaps = gaps[torch.arange(len(gaps)) != incumbent_index]
        gaps[incumbent_index] = -rival_gaps.max().abs()
    return log_ei(Posterior(gaps[:, None], update_deviation), Query(best=0.0, observations=len(gaps), rng=rng))
