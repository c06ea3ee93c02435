"""The default method's settings. Its models are imported later, because torch and SciPy are slow to import."""

from dataclasses import dataclass

from dspy_hbbops.core.budget import get_final_sample_size
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.field_validation import normalize_integer_fields, normalize_real_field
from dspy_hbbops.core.preload import preload_module
from dspy_hbbops.methods.base import Method, Problem, Search
from dspy_hbbops.methods.pooled.bracket_schedule import BracketSchedule
from dspy_hbbops.methods.pooled.bracket_search import BracketSearch
from dspy_hbbops.methods.pooled.schedule import get_growth_levels


@dataclass(frozen=True)
class Pooled(Method):
    """Races candidates under one Gaussian process on all evaluations. See docs/method.md.

    Args:
        b_min: For a fixed pool, the fewest examples on the first rung.
        eta: For a fixed pool, the factor by which the contenders shrink from one rung to the next.
        margin: The smallest gain that matters, as a fraction of the scores' spread: 0.01 is at most one point.
        risk: The search stops once the probability of such a gain is below this. 0 never stops early.
        embeddings: For a fixed pool, adds kernels on the encoder's vectors.
        pick_examples: For a fixed pool, False evaluates plain random prefixes of the examples.

    Raises:
        InputError: A setting is out of range.
    """

    b_min: int = 1
    eta: int = 2
    margin: float = 0.01
    risk: float = 0.02
    embeddings: bool = False
    pick_examples: bool = True

    def __post_init__(self) -> None:
        normalize_integer_fields(self, b_min=1, eta=2)
        normalize_real_field(self, "margin", minimum=0)
        normalize_real_field(self, "risk", minimum=0, maximum=1)
        if self.risk == 1:
            raise InputError(f"risk must be below 1, got {self.risk!r}.")

    @property
    def needs_encoder(self) -> bool:
        return self.embeddings

    @property
    def can_grow(self) -> bool:
        return True

    def levels(self, n_examples: int, max_calls: int, pool_size: int) -> list[int]:
        return self._create_schedule().get_levels(n_examples, max_calls, pool_size)

    def get_remaining_levels(
        self, n_examples: int, max_calls: int, spent_calls: int, pool_size: int, is_growing: bool = False
    ) -> list[int]:
        if is_growing:
            return get_growth_levels(get_final_sample_size(n_examples, max_calls))
        return self.levels(n_examples, max_calls, pool_size)

    def get_min_calls(self, n_examples: int, max_calls: int, pool_size: int) -> int:
        min_calls = super().get_min_calls(n_examples, max_calls, pool_size)
        if max_calls < pool_size * n_examples:
            min_calls += get_final_sample_size(n_examples, max_calls)
        return min_calls

    def preload(self) -> None:
        preload_module(f"{__package__}.growing_search")
        preload_module(f"{__package__}.ranking")

    def start(self, problem: Problem) -> Search:
        if problem.grower is not None:
            from dspy_hbbops.methods.pooled.growing_search import GrowingSearch

            return GrowingSearch(problem, problem.grower, margin=self.margin, risk=self.risk)
        return BracketSearch(
            problem, self._create_schedule(), margin=self.margin, risk=self.risk, pick_examples=self.pick_examples
        )

    def _create_schedule(self) -> BracketSchedule:
        return BracketSchedule(b_min=self.b_min, eta=self.eta)
