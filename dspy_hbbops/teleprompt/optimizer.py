"""The DSPy optimizer."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, Literal

import dspy
from dspy.teleprompt import Teleprompter

from dspy_hbbops.core.events import Callback
from dspy_hbbops.methods.base import Method
from dspy_hbbops.methods.registry import DEFAULT_METHOD
from dspy_hbbops.result import Result
from dspy_hbbops.runtime.concurrency import Concurrency
from dspy_hbbops.surrogates.encoders import DEFAULT_ENCODER, EncoderSpec
from dspy_hbbops.teleprompt.compilation import Compilation
from dspy_hbbops.teleprompt.inputs import CompileInputs, validate_inputs
from dspy_hbbops.teleprompt.metric import Metric
from dspy_hbbops.teleprompt.peer_arguments import (
    declare_compile_arguments,
    translate_compile_arguments,
    translate_constructor_arguments,
)
from dspy_hbbops.teleprompt.plan import Plan, create_plan
from dspy_hbbops.teleprompt.settings import Settings
from dspy_hbbops.teleprompt.stored_run import apply_format_1_defaults, read_stored_run

DATA_ARGUMENTS = ("valset", "teacher", "testset", "instructions", "demo_sets")


class HbBoPsOptimizer(Teleprompter):
    """Searches the instructions and demos of a DSPy program with multi-fidelity racing and a Gaussian process.

    Args:
        metric: `metric(example, prediction)`, optionally with a trace or GEPA's five parameters. Higher is better.
        auto: The preset budget: "light", "medium" or "heavy". With None, give another limit.
        max_metric_calls: A hard cap on metric calls before the test, in place of the preset's.
        max_cost: Dollars after which no new call starts, reflection and test calls included.
        max_seconds: Seconds after which no new call starts, test calls included.
        method: A method's name, or a method composed from `dspy_hbbops.parts`.
        grow: Let `pooled` add rewritten instructions and recombined demo sets during the search.
        reflection_lm: Rewrites instructions from failures. By default `prompt_model`, then DSPy's LM.
        max_reflection_calls: A hard cap on calls of `reflection_lm`. By default it is sized to the budget.
        retrieval: None measures demos retrieved for each input and offers them as `result.retrieval_program`.
            True lets them win. False never tries them.
        required_text: Text that every instruction contains verbatim, or a dict of such texts by predictor name.
        max_prompt_tokens: No candidate is evaluated in which a predictor's instruction and demos exceed this.
        frozen_predictors: The names of predictors to leave unchanged.
        dataset_metric: `dataset_metric(examples, predictions)`, such as macro-F1. It chooses among the finalists and
            scores the test set, while `metric` guides the search.
        warm_start: The `run_dir` of an earlier run, whose best prompts and still valid scores this run starts from.
        num_threads: The number of calls in flight. By default DSPy's setting, twice a pool's workers, or 64 on Dask.
        executor: Runs the calls in place of threads, on a Dask cluster for instance.
        seed: Seeds the split, the candidates and the search.
        progress: Show a progress bar on a terminal.
        mlflow: Log to MLflow's tracking URI, experiment and active run.
        run_dir: The journal's directory. An earlier run's directory resumes it.
        encoder: A sentence-transformers name, a directory or a function of texts, for retrieval and for the methods
            that embed prompts.
        prompt_model: Proposes the instructions of the first pool. By default DSPy's LM.
        task_model: Runs the predictors that have no LM of their own. By default DSPy's LM.
        teacher_settings: DSPy settings for bootstrapping, such as `{"lm": larger_lm}`.
        max_bootstrapped_demos: A cap on the traces in a demo set.
        max_labeled_demos: The size up to which a set is filled with labeled examples. If both caps are None, the
            search chooses the demo count, up to 32. If one is None, it is 4.
        metric_threshold: The score that makes a trace a demo.
        num_instructions: The instructions of each predictor in the first pool, its own included.
        num_demo_sets: The same for demo sets.
        call_timeout: Seconds after which a call that hangs is made again.
        outage_seconds: For how long a failing service is retried.
        callbacks: Functions of an event. One that returns True stops the search.
        *peer_positional: MIPROv2's positional arguments.
        **peer_arguments: The other arguments of MIPROv2 and GEPA; see docs/switching.md.

    Raises:
        InputError: An argument cannot be used.
    """

    def __init__(
        self,
        metric: Any,
        *peer_positional: Any,
        auto: Literal["light", "medium", "heavy"] | None = "light",
        max_metric_calls: int | None = None,
        max_cost: float | None = None,
        max_seconds: float | None = None,
        method: str | Method = DEFAULT_METHOD,
        grow: bool = True,
        reflection_lm: dspy.BaseLM | None = None,
        max_reflection_calls: int | None = None,
        retrieval: bool | None = None,
        required_text: str | Mapping[str, str] | None = None,
        max_prompt_tokens: int | None = None,
        frozen_predictors: Sequence[str] = (),
        dataset_metric: Callable[[list[Any], list[Any]], float] | None = None,
        warm_start: str | Path | None = None,
        num_threads: int | None = None,
        executor: Executor | None = None,
        seed: int = 0,
        progress: bool = True,
        mlflow: bool = True,
        run_dir: str | Path | None = None,
        encoder: EncoderSpec = DEFAULT_ENCODER,
        prompt_model: dspy.BaseLM | None = None,
        task_model: dspy.BaseLM | None = None,
        teacher_settings: Mapping[str, Any] | None = None,
        max_bootstrapped_demos: int | None = None,
        max_labeled_demos: int | None = None,
        metric_threshold: float | None = None,
        num_instructions: int | None = None,
        num_demo_sets: int | None = None,
        call_timeout: float | None = Concurrency.call_timeout,
        outage_seconds: float | None = Concurrency.outage_seconds,
        callbacks: Sequence[Callback] | None = None,
        **peer_arguments: Any,
    ) -> None:
        arguments = locals()
        super().__init__()
        Metric(metric)
        fields = translate_constructor_arguments(arguments, KEYWORD_DEFAULTS, peer_positional, peer_arguments)
        self.settings = Settings(metric=metric, **fields)
        self._compilation: Compilation | None = None

    @property
    def result(self) -> Result | None:
        """What the last `compile` found, also if it raised. During a compile, a snapshot."""
        return None if self._compilation is None else self._compilation.get_result()

    @declare_compile_arguments
    def compile(
        self,
        student: dspy.Module,
        trainset: Any,
        *,
        valset: Any = None,
        teacher: dspy.Module | None = None,
        testset: Any = None,
        instructions: Any = None,
        demo_sets: Any = None,
        **peer_arguments: Any,
    ) -> dspy.Module:
        """Search for the best prompt.

        Args:
            student: The program. It is not changed.
            trainset: An iterable of examples or dicts, a `datasets.Dataset` or a DataFrame.
            valset: The examples that measure and choose the winner. By default a part of `trainset`.
            teacher: The program whose traces become demos. By default `student`.
            testset: Scored after the search, on the winner and the original.
            instructions: The only instructions to try. With several predictors, a dict by predictor name.
            demo_sets: The only demo sets to try. With several predictors, a dict by predictor name.
            **peer_arguments: The other arguments of MIPROv2's `compile`, such as `num_trials` and `seed`.

        Returns:
            A copy of `student` with the winning prompt.

        Raises:
            InputError: An argument cannot be used. Nothing has been spent.
            ScoringError: The program or the metric fails on everything.
            ServiceError: A service refused a call or stayed down. The run can be resumed.
            JournalError: The journal is in use, damaged, or belongs to another run.
        """
        self._compilation = None
        inputs = self._validate_inputs(
            student,
            trainset,
            valset=valset,
            teacher=teacher,
            testset=testset,
            instructions=instructions,
            demo_sets=demo_sets,
            **peer_arguments,
        )
        self._compilation = Compilation(inputs)
        return self._compilation.run()

    def plan(self, student: dspy.Module, trainset: Any, **compile_arguments: Any) -> Plan:
        """Estimate what `compile` would do, without calling a model.

        Args:
            student: The program.
            trainset: The training data.
            **compile_arguments: The other arguments of `compile`.

        Returns:
            The pool, fidelity levels, calls, tokens and cost. For an existing `run_dir`, what is left to pay.

        Raises:
            InputError: An argument cannot be used.
        """
        return create_plan(self._validate_inputs(student, trainset, **compile_arguments))

    def _validate_inputs(self, student: dspy.Module, trainset: Any, **compile_arguments: Any) -> CompileInputs:
        changes = translate_compile_arguments(self.settings.peer_options, compile_arguments, DATA_ARGUMENTS)
        data_arguments = {name: compile_arguments.get(name) for name in DATA_ARGUMENTS}
        settings = dataclasses.replace(self.settings, **changes)
        settings = apply_format_1_defaults(settings, read_stored_run(settings.run_dir, reads_calls=False))
        return validate_inputs(settings, student, trainset, **data_arguments)


# Read once, because MLflow's autolog and subclasses can wrap the constructor.
KEYWORD_DEFAULTS = dict(HbBoPsOptimizer.__init__.__kwdefaults__ or {})
