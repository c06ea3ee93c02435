"""HbBoPs, its peers and the baselines, on the same examples and the same test set."""

import dataclasses
import inspect
from pathlib import Path
from typing import Any

import dspy

from dspy_hbbops.benchmark.comparison import optimizer_names as names
from dspy_hbbops.benchmark.comparison.job import ComparisonJob
from dspy_hbbops.benchmark.comparison.plan import ComparisonPlan
from dspy_hbbops.benchmark.comparison.report import Comparison
from dspy_hbbops.benchmark.comparison.shared_setup import create_shared_setup
from dspy_hbbops.benchmark.mipro import FIXED_POOL_OPTIONS
from dspy_hbbops.core.errors import InputError
from dspy_hbbops.core.inputs import validate_integer
from dspy_hbbops.teleprompt.compilation import generate_run_directory
from dspy_hbbops.teleprompt.inputs import CompileInputs, validate_inputs
from dspy_hbbops.teleprompt.optimizer import HbBoPsOptimizer
from dspy_hbbops.teleprompt.settings import Settings
from dspy_hbbops.teleprompt.stored_run import apply_format_1_defaults, is_format_1_run, read_stored_run

# MIPROv2 has no equivalent of these, so a comparison with one of them would be unfair.
UNSUPPORTED_SETTINGS = (
    "executor",
    "run_dir",
    "max_cost",
    "max_seconds",
    "required_text",
    "max_prompt_tokens",
    "frozen_predictors",
    "dataset_metric",
    "warm_start",
)


def compare(
    program: dspy.Module,
    metric: Any,
    trainset: Any,
    *,
    testset: Any,
    valset: Any = None,
    teacher: dspy.Module | None = None,
    instructions: Any = None,
    demo_sets: Any = None,
    seeds: int = 3,
    fixed_pool: bool = False,
    gepa: bool = False,
    gepa_parallel: bool = False,
    baselines: bool | None = None,
    plan: bool = False,
    output: str | Path | None = None,
    **options: Any,
) -> Comparison | ComparisonPlan:
    """Run HbBoPs and MIPROv2 for each seed, save the programs that they return, and score those on `testset`.

    The planned cost is printed first, unless `progress=False`.

    Args:
        program: The student. It is not changed.
        metric: As for `HbBoPsOptimizer`.
        trainset: As for `compile`. Every optimizer gets the same training and validation examples.
        testset: The held-out examples.
        valset: As for `compile`.
        teacher: As for `compile`. GEPA does not use it.
        instructions: With `fixed_pool`, the instructions of the pool.
        demo_sets: With `fixed_pool`, the demo sets of the pool.
        seeds: The number of seeds, counted from the option `seed`.
        fixed_pool: Let HbBoPs and MIPROv2 search one pool at an equal budget, in place of running end to end.
        gepa: Run GEPA too.
        gepa_parallel: Run GEPA with parallel proposals too.
        baselines: Score `LabeledFewShot` and nearest-neighbor demos. None means True, except for an `output` that
            release 0.1.0 wrote.
        plan: Return the planned cost, and call no model.
        output: The directory for the programs and the results. An earlier comparison's directory resumes it.
        **options: The arguments of `HbBoPsOptimizer`, except those that MIPROv2 has no equivalent of.

    Returns:
        The comparison, or with `plan` its plan.

    Raises:
        InputError: An argument cannot be used. Nothing has been spent.
        ServiceError: A service failed. Finished runs are kept, and a peer's affected run is discarded.
        JournalError: `output` is in use, damaged, or belongs to another comparison.
    """
    seed_count = validate_integer("seeds", seeds, minimum=1)
    if testset is None:
        raise InputError("A comparison needs a testset.")
    output_directory = Path(output or generate_run_directory()).expanduser()
    stored_comparison = read_stored_run(output_directory)
    is_format_1 = is_format_1_run(stored_comparison)
    inputs = validate_inputs(
        apply_format_1_defaults(_create_settings(metric, options, fixed_pool), stored_comparison),
        program,
        trainset,
        valset=valset,
        teacher=teacher,
        testset=testset,
        instructions=instructions if fixed_pool else None,
        demo_sets=demo_sets if fixed_pool else None,
    )
    if inspect.getattr_static(program, "forward", None) is None:
        raise InputError(
            f"MIPROv2 cannot run {type(program).__name__}, which has no forward. Pass dspy.syncify(program)."
        )
    setups = [
        create_shared_setup(_resplit_inputs(inputs, seed), fixed_pool, output_directory, is_format_1)
        for seed in range(inputs.settings.seed, inputs.settings.seed + seed_count)
    ]
    has_baselines = not is_format_1 if baselines is None else baselines
    is_optional_included = {
        names.GEPA: gepa,
        names.PARALLEL_GEPA: gepa_parallel,
        names.LABELED_FEW_SHOT: has_baselines,
        names.NEAREST_NEIGHBORS: has_baselines,
    }
    optimizer_names = [name for name in names.ALL_NAMES if is_optional_included.get(name, True)]
    job = ComparisonJob(inputs, setups, optimizer_names)
    if plan:
        return job.create_plan(stored_comparison)
    return job.run_comparison(output_directory, is_format_1)


def _create_settings(metric: Any, options: dict[str, Any], is_fixed_pool: bool) -> Settings:
    settings = HbBoPsOptimizer(metric, **options).settings
    for name in UNSUPPORTED_SETTINGS:
        if getattr(settings, name) not in (None, ()):
            raise InputError(f"A comparison does not take {name}, which it cannot apply to MIPROv2.")
    return dataclasses.replace(settings, **FIXED_POOL_OPTIONS) if is_fixed_pool else settings


def _resplit_inputs(inputs: CompileInputs, seed: int) -> CompileInputs:
    """Return the inputs for another seed. They are made from `inputs`, because the user's iterators are exhausted."""
    if seed == inputs.settings.seed:
        return inputs
    return validate_inputs(
        dataclasses.replace(inputs.settings, seed=seed),
        inputs.student.program,
        inputs.data.datasets.trainset,
        valset=inputs.data.datasets.valset,
        teacher=None if inputs.teacher is inputs.student else inputs.teacher.program,
        instructions=inputs.instructions,
        demo_sets=inputs.demo_sets,
    )
