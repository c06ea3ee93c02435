"""Which LM serves each role of a compile, and the credentials that they hold."""

from dataclasses import dataclass

import dspy

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.secrets import get_environment_secrets, iter_secrets
from dspy_hbbops.teleprompt.metering import get_token_prices
from dspy_hbbops.teleprompt.program_template import ProgramTemplate, find_secrets
from dspy_hbbops.teleprompt.settings import Settings


@dataclass(frozen=True)
class LanguageModels:
    """The LMs by role.

    Attributes:
        default_lm: Runs the student's predictors that have no LM of their own.
        default_teacher_lm: The same for the teacher.
        task_lms: The LM of each of the student's predictors, frozen ones too.
        teacher_lms: The same for the teacher.
        secrets: The credentials of all LMs and of the environment.
    """

    default_lm: dspy.BaseLM
    default_teacher_lm: dspy.BaseLM
    task_lms: list[dspy.BaseLM]
    teacher_lms: list[dspy.BaseLM]
    prompt_lm: dspy.BaseLM
    reflection_lm: dspy.BaseLM
    secrets: frozenset[str]


def resolve_language_models(settings: Settings, student: ProgramTemplate, teacher: ProgramTemplate) -> LanguageModels:
    """Raises InputError if a role has no LM, or if `max_cost` is set and a price is unknown."""
    default_lm = settings.task_model or dspy.settings.lm
    default_teacher_lm = settings.teacher_settings.get("lm") or default_lm
    task_lms = [lm or default_lm for lm in student.lms]
    teacher_lms = [lm or default_teacher_lm for lm in teacher.lms]
    prompt_lm = settings.prompt_model or dspy.settings.lm or task_lms[0]
    reflection_lm = settings.reflection_lm or prompt_lm
    lms = [*task_lms, *teacher_lms, prompt_lm, reflection_lm]
    for lm in lms:
        _validate_lm(lm, settings.max_cost)
    configured_lms = [lm for lm in (*lms, dspy.settings.lm) if isinstance(lm, dspy.BaseLM)]
    lm_secrets = [iter_secrets(lm.kwargs) for lm in configured_lms]
    return LanguageModels(
        default_lm=default_lm,
        default_teacher_lm=default_teacher_lm,
        task_lms=task_lms,
        teacher_lms=teacher_lms,
        prompt_lm=prompt_lm,
        reflection_lm=reflection_lm,
        secrets=get_environment_secrets().union(
            *lm_secrets, student.secrets, teacher.secrets, find_secrets(settings.metric)
        ),
    )


def _validate_lm(lm: object, max_cost: float | None) -> None:
    if not isinstance(lm, dspy.BaseLM):
        raise InputError(f"Expected a dspy.LM, got {lm!r}. Call dspy.configure(lm=dspy.LM(...)) or pass task_model.")
    # Only a call can show whether a custom engine reports its cost.
    if max_cost is not None and isinstance(lm.engine, str) and get_token_prices(lm) is None:
        raise InputError(
            f"Cannot enforce max_cost={max_cost}: the price of {lm.model} is unknown. "
            "Set max_cost=None and use max_metric_calls."
        )
