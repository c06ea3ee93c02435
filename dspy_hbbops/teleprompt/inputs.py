"""Everything that `compile` was given, validated before any money is spent."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dspy

from dspy_hbbops.core.budget import get_baseline_size
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.space import validate_choice_counts
from dspy_hbbops.methods.base import Method, ProblemSize
from dspy_hbbops.methods.pooled.schedule import get_default_max_rewrites
from dspy_hbbops.methods.registry import resolve_method
from dspy_hbbops.teleprompt.constraints import apply_constraints
from dspy_hbbops.teleprompt.datasets import Datasets, SplitData, read_datasets
from dspy_hbbops.teleprompt.labeled_demos import has_complete_labels
from dspy_hbbops.teleprompt.language_models import LanguageModels, resolve_language_models
from dspy_hbbops.teleprompt.metric import Metric
from dspy_hbbops.teleprompt.program_template import ProgramTemplate
from dspy_hbbops.teleprompt.settings import Settings
from dspy_hbbops.teleprompt.sizes import Sizes, compute_sizes
from dspy_hbbops.teleprompt.split import Split, create_split

MAX_SEARCHED_DEMOS = 32
# The value of a demo cap that is None while the other is set.
DEFAULT_DEMO_CAP = 4


@dataclass(frozen=True)
class CompileInputs:
    """`instructions` and `demo_sets` hold the user's own choices by predictor name, the student's first.

    A frozen predictor has exactly one of each. `notes` are remarks on the inputs, for the summary.
    """

    settings: Settings
    metric: Metric
    method: Method
    student: ProgramTemplate
    teacher: ProgramTemplate
    instructions: dict[str, list[str]]
    demo_sets: dict[str, list[Sequence[dspy.Example]]]
    data: SplitData
    models: LanguageModels
    max_calls: int
    required_texts: dict[str, str]
    notes: tuple[str, ...]

    @property
    def predictor_names(self) -> list[str]:
        return list(self.student.predictors)

    @property
    def sizes(self) -> Sizes:
        return compute_sizes(
            self.settings,
            self.max_calls,
            len(self.predictor_names),
            is_zero_shot=self.is_zero_shot,
            is_growing=self.is_growing,
            can_rewrite=bool(self.rewrite_predictor_names),
        )

    @property
    def is_demo_count_searched(self) -> bool:
        return self.settings.max_bootstrapped_demos is None and self.settings.max_labeled_demos is None

    @property
    def max_traces(self) -> int:
        return self._resolve_demo_cap(self.settings.max_bootstrapped_demos)

    @property
    def max_labeled(self) -> int:
        return self._resolve_demo_cap(self.settings.max_labeled_demos)

    @property
    def is_zero_shot(self) -> bool:
        return self.max_traces == self.max_labeled == 0

    @property
    def is_growing(self) -> bool:
        has_open_axis = bool(self.demo_predictor_names) or len(self.instructions) < len(self.predictor_names)
        return self.settings.grow and self.method.can_grow and has_open_axis

    @property
    def rewrite_predictor_names(self) -> list[str]:
        """The predictors whose instructions may be rewritten."""
        if not self.is_growing or self.settings.max_reflection_calls == 0 or not self.data.datasets.can_separate:
            return []
        return [name for name in self.predictor_names if name not in self.instructions]

    @property
    def max_rewrites(self) -> int:
        if not self.rewrite_predictor_names:
            return 0
        return self.settings.max_reflection_calls or get_default_max_rewrites(self.max_calls)

    @property
    def demo_predictor_names(self) -> list[str]:
        """The predictors whose demo sets are generated."""
        if self.is_zero_shot:
            return []
        return [name for name in self.predictor_names if name not in self.demo_sets]

    @property
    def proposal_predictor_names(self) -> list[str]:
        """The predictors that get proposed instructions in the first pool."""
        if self.sizes.instructions == 1:
            return []
        return [name for name in self.predictor_names if name not in self.instructions]

    @property
    def n_examples(self) -> int:
        return min(self.sizes.validation, self.data.validation_count)

    @property
    def max_bootstrap_calls(self) -> int:
        if not self.demo_predictor_names or self.sizes.demo_sets == 1:
            return 0
        if self.is_demo_count_searched and self.teacher is self.student and not self.settings.teacher_settings:
            signatures = [self.student.predictors[name].signature for name in self.demo_predictor_names]
            # A trace would only repeat its labeled example.
            if has_complete_labels(
                signatures, list(map(self.data.get_training_example, range(self.data.training_count)))
            ):
                return 0
        return min(self.sizes.bootstrap_calls, self.data.training_count)

    @property
    def max_test_calls(self) -> int:
        return 2 * len(self.data.datasets.testset)

    @property
    def max_choice_counts(self) -> dict[str, tuple[int, int]]:
        """The numbers of instructions and demo sets in the first pool, by predictor. Duplicates can lower them."""
        sizes = self.sizes
        can_draw_demos = self.data.training_count and not self.is_zero_shot
        generated_set_count = sizes.demo_sets if can_draw_demos else 1
        return {
            name: (
                len(self.instructions.get(name, ())) or sizes.instructions,
                len(self.demo_sets.get(name, ())) or generated_set_count,
            )
            for name in self.predictor_names
        }

    @property
    def max_pool_size(self) -> int:
        return math.prod(map(math.prod, self.max_choice_counts.values()))

    def _resolve_demo_cap(self, cap: int | None) -> int:
        if cap is not None:
            return cap
        return MAX_SEARCHED_DEMOS if self.is_demo_count_searched else DEFAULT_DEMO_CAP

    def replace_split(self, split: Split) -> "CompileInputs":
        return dataclasses.replace(self, data=SplitData(self.data.datasets, split))

    def get_problem_size(self, max_calls: int) -> ProblemSize:
        inputs = dataclasses.replace(self, max_calls=max_calls)
        overhead_calls = inputs.max_bootstrap_calls + get_baseline_size(inputs.n_examples, max_calls)
        return ProblemSize(inputs.n_examples, inputs.max_pool_size, overhead_calls)


def validate_inputs(
    settings: Settings,
    student: Any,
    trainset: Any,
    *,
    valset: Any = None,
    teacher: Any = None,
    testset: Any = None,
    instructions: Any = None,
    demo_sets: Any = None,
) -> CompileInputs:
    """Raises InputError for anything that would make the compile fail or waste calls."""
    provided_student = ProgramTemplate("student", student, settings.finds_nested_predictors)
    prompts = apply_constraints(settings, provided_student, instructions, demo_sets)
    teacher_template = _create_teacher_template(teacher, prompts.student, settings)
    datasets = read_datasets(prompts.student.program, trainset, valset, testset, prompts.list_demos())
    inputs = CompileInputs(
        settings=settings,
        metric=Metric(settings.metric),
        method=resolve_method(settings.method),
        student=prompts.student,
        teacher=teacher_template,
        instructions=prompts.instructions,
        demo_sets=prompts.demo_sets,
        data=SplitData(datasets, Split([], [])),
        models=resolve_language_models(settings, prompts.student, teacher_template),
        max_calls=_compute_max_calls(settings, prompts.student, datasets),
        required_texts=prompts.required_texts,
        notes=(),
    )
    inputs = inputs.replace_split(_choose_split(inputs))
    for name, (instruction_count, demo_set_count) in inputs.max_choice_counts.items():
        validate_choice_counts(name, instruction_count, demo_set_count)
    inputs.method.check_budget(inputs.get_problem_size, inputs.max_calls)
    return dataclasses.replace(inputs, notes=(*prompts.notes, *_list_notes(inputs)))


def _compute_max_calls(settings: Settings, student: ProgramTemplate, datasets: Datasets) -> int:
    valset_count = None if datasets.valset is None else len(datasets.valset)
    peer_max_calls = settings.peer_options.compute_max_calls(len(datasets.trainset), valset_count)
    return settings.get_max_calls(len(student.predictors), peer_max_calls)


def _choose_split(inputs: CompileInputs) -> Split:
    datasets = inputs.data.datasets
    return create_split(
        datasets.train_keys,
        datasets.validation_keys,
        inputs.settings.seed,
        needs_training=bool(inputs.demo_predictor_names or inputs.proposal_predictor_names or inputs.is_growing),
        needs_large_training=inputs.is_growing or bool(inputs.demo_predictor_names and inputs.is_demo_count_searched),
    )


def _list_notes(inputs: CompileInputs) -> list[str]:
    datasets = inputs.data.datasets
    notes = list(inputs.settings.peer_options.get_notes(inputs.max_calls))
    if nested_names := inputs.student.nested_predictor_names:
        notes.append(f"DSPy's load() does not find {', '.join(nested_names)}; load this program with load_program")
    if datasets.overlap_count:
        notes.append(
            f"{datasets.overlap_count:,} test examples are also in trainset, valset or a demo set, and were left out"
        )
    if inputs.is_growing and not datasets.can_separate:
        notes.append("no instruction was rewritten: that needs training examples that are not validation examples")
    return notes


def _create_teacher_template(teacher: Any, student: ProgramTemplate, settings: Settings) -> ProgramTemplate:
    # BetterTogether passes a list.
    if isinstance(teacher, list) and len(teacher) < 2:
        teacher = teacher[0] if teacher else None
    template = student if teacher is None else ProgramTemplate("teacher", teacher, settings.finds_nested_predictors)
    if list(template.predictors) != list(student.predictors):
        raise InputError(
            f"The teacher's predictors are {list(template.predictors)}; expected {list(student.predictors)}."
        )
    return template
