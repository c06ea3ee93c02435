"""The DSPy settings and the meter of one job, carried into the threads that its program starts."""

import asyncio
import functools
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import dspy
from dspy.dsp.utils.settings import main_thread_config, thread_local_overrides

from dspy_hbbops.runtime.attempt import get_current_attempt
from dspy_hbbops.teleprompt.copying import Copier
from dspy_hbbops.teleprompt.lm_view import SHARED_DEMO_COUNT_SETTING, LMView, create_lm_view
from dspy_hbbops.teleprompt.metering import UsageMeter
from dspy_hbbops.teleprompt.program_template import Binding, ProgramTemplate
from dspy_hbbops.teleprompt.traces import CONCURRENT_ATTRIBUTE, PREDICTOR_NAME_ATTRIBUTE

JOB_SETTING = "hbbops_job"
# These adapters call no LM but the predictor's.
PLAIN_ADAPTERS = (type(None), dspy.XMLAdapter, dspy.ChatAdapter, dspy.JSONAdapter)
PLAIN_FORWARD_METHODS = (dspy.Predict.forward, dspy.ChainOfThought.forward)
PLAIN_CALL_METHODS = (dspy.Module.__call__, dspy.Predict.__call__)


class JobContext:
    """A plain thread starts without DSPy's context, so each module and LM of the job's copy enters it when called.

    Attributes:
        meter: Counts and limits the job's LM calls.
        bypasses_cache: Whether they skip DSPy's cache.
        has_predictor_calls: Whether an optimized predictor has been called.
    """

    def __init__(self, settings: Mapping[str, Any], keeps_trace: bool = False) -> None:
        self.meter = UsageMeter(get_current_attempt())
        self.bypasses_cache = self.meter.attempt.bypasses_cache
        self.start_call = self.meter.start_call
        self.finish_call = self.meter.finish_call
        self.has_predictor_calls = False
        self._keeps_trace = keeps_trace
        self._views: dict[int, tuple[dspy.BaseLM, dspy.BaseLM]] = {}
        self._root_caller: tuple[int, Any] | None = None
        self._settings = {**settings, **self.meter.get_settings(settings["callbacks"]), "trace": [], JOB_SETTING: self}
        self._settings["lm"] = self._get_view(settings.get("lm"))

    def __deepcopy__(self, memo: dict[int, Any]) -> "JobContext":
        return self  # The copies that BestOfN and Refine run belong to the same job.

    def open_context(self) -> AbstractContextManager[Any]:
        """Return the context for the thread that runs the job."""
        return dspy.context(**self._settings)

    def enter_context(self) -> AbstractContextManager[Any]:
        """Return the job's context for a thread that lacks it. What the thread has set itself stays."""
        overrides = thread_local_overrides.get()
        if overrides.get(JOB_SETTING) is self:
            return nullcontext()
        if JOB_SETTING in overrides:
            return self.open_context()
        own_settings = {name: value for name, value in overrides.items() if value is not main_thread_config.get(name)}
        settings = {**self._settings, **own_settings}
        settings["usage_tracker"] = self.meter
        settings["caller_modules"] = [self.meter, *own_settings.get("caller_modules", ())]
        if self.meter not in settings["callbacks"]:
            settings["callbacks"] = [*settings["callbacks"], self.meter]
        return dspy.context(**settings)

    def enter_program_context(self, program: dspy.Module) -> AbstractContextManager[Any]:
        """Return the context for calling the program, whose `forward` adds the meter's callback if it needs it."""
        includes_meter = type(program).__call__ not in PLAIN_CALL_METHODS
        return dspy.context(callbacks=self._get_callbacks(includes_meter))

    def create_program(self, template: ProgramTemplate, binding: Binding) -> dspy.Module:
        """Return a copy of the template for this job alone."""
        copier = Copier(self._get_view)
        program, predictors = template.bind_copy(binding, copier)
        for name, predictor in predictors.items():
            vars(predictor)[PREDICTOR_NAME_ATTRIBUTE] = name
        self._install_hooks(copier)
        return program

    def copy_judges(self, metric_function: Any) -> Any:
        """Return a metric whose modules and LMs belong to this job. Its other state stays shared."""
        copier = Copier(self._get_view, copies_state=False)
        function = copier.copy_value(metric_function)
        self._install_hooks(copier)
        return function

    def _get_view(self, lm: Any) -> Any:
        if not isinstance(lm, dspy.BaseLM) or (isinstance(lm, LMView) and lm._job is self):
            return lm
        # The entry keeps `lm` alive, so that its id is not reused.
        return self._views.setdefault(id(lm), (lm, create_lm_view(lm, self)))[1]

    def _install_hooks(self, copier: Copier) -> None:
        for module in copier.modules:
            for name, hook in (("forward", self._run_forward), ("aforward", self._run_aforward)):
                with suppress(AttributeError):
                    # Reading `module.forward` makes DSPy log a warning.
                    vars(module)[name] = functools.partial(hook, module, object.__getattribute__(module, name))

    def _run_forward(self, module: dspy.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.enter_context(), self._prepare_call(module, kwargs):
            return forward(*args, **kwargs)

    async def _run_aforward(
        self, module: dspy.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        with self.enter_context(), self._prepare_call(module, kwargs):
            return await forward(*args, **kwargs)

    def _prepare_call(self, module: dspy.Module, inputs: dict[str, Any]) -> AbstractContextManager[Any]:
        """Update `inputs` for a module's call, and return the context for it."""
        caller = _identify_caller()
        self._root_caller = self._root_caller or caller
        settings: dict[str, Any] = {"callbacks": self._get_callbacks(includes_meter=not _calls_only_views(module))}
        if isinstance(module, dspy.Predict):
            self._prepare_predictor(module, inputs, is_concurrent=caller != self._root_caller)
            shared_demo_count = 0 if "demos" in inputs else len(module.demos)
            settings |= {"lm": self._get_view(dspy.settings.lm), SHARED_DEMO_COUNT_SETTING: shared_demo_count}
        return dspy.context(**settings)

    def _prepare_predictor(self, predictor: dspy.Predict, inputs: dict[str, Any], is_concurrent: bool) -> None:
        attributes = vars(predictor)
        if PREDICTOR_NAME_ATTRIBUTE in attributes:
            self.has_predictor_calls = True
            if is_concurrent:
                attributes[CONCURRENT_ATTRIBUTE] = True
            if self._keeps_trace:
                _snapshot_inputs(inputs)
        # The program may have chosen another LM since it was copied.
        attributes["lm"] = self._get_view(predictor.lm)
        if "lm" in inputs:
            inputs["lm"] = self._get_view(inputs["lm"])

    def _get_callbacks(self, includes_meter: bool) -> list[Any]:
        """The meter is a callback only around code that can call a tool or an LM without a view.

        Any callback costs 0.3 ms for each module, adapter and LM call, and 2 ms more for a ChainOfThought, whose
        signature DSPy then rebuilds on every call.
        """
        callbacks = [callback for callback in dspy.settings.callbacks or () if callback is not self.meter]
        return [*callbacks, self.meter] if includes_meter else callbacks


def _calls_only_views(module: dspy.Module) -> bool:
    forward = getattr(type(module), "forward", None)
    return forward in PLAIN_FORWARD_METHODS and type(dspy.settings.adapter) in PLAIN_ADAPTERS


def _identify_caller() -> tuple[int, Any]:
    try:
        task = asyncio.current_task()
    except RuntimeError:  # No event loop is running.
        task = None
    return threading.get_ident(), task


def _snapshot_inputs(inputs: dict[str, Any]) -> None:
    """A chat or agent loop appends each answer to its history, and the trace would show it as an input."""
    copier = Copier()
    for name, value in inputs.items():
        if isinstance(value, dspy.History | list | dict) and name != "demos":
            inputs[name] = copier.copy_value(value)
