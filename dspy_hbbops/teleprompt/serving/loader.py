"""The `loader_module` of a logged model. MLflow imports it by name, so it must not move."""

import json
import sys
import types
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dspy
from dspy.utils.json_utils import dumps

from dspy_hbbops.core.errors import InputError
from dspy_hbbops.teleprompt.saving import load_program_state

if TYPE_CHECKING:
    import pandas as pd

SOURCE_FILE_NAME = "model.py"
STATE_FILE_NAME = "program.json"


class ProgramModel:
    """A program that is rebuilt from `source`, a module of factory functions, and from its JSON `state`."""

    def __init__(self, source: str, state: Any) -> None:
        module = types.ModuleType(f"dspy_hbbops_model_{uuid.uuid4().hex}")
        # Pydantic and dataclasses look a class's module up by name.
        sys.modules[module.__name__] = module
        exec(compile(source, SOURCE_FILE_NAME, "exec"), vars(module))
        self.program = load_program_state(state, module._create_student(), encoder=module._get_encoder())
        self.lm = module._create_lm()
        self.adapter = module._create_adapter()
        predictors = dict(self.program.named_sub_modules(dspy.Predict))
        for name, lm in module._create_predictor_lms().items():
            # An LM from the student's constructor stays, because it may have read its key from the environment.
            if getattr(predictors[name].lm, "model", None) != lm.model:
                predictors[name].lm = lm

    def predict(self, model_input: "pd.DataFrame", params: Mapping[str, Any] | None = None) -> list[Any]:
        """Return the program's outputs for each row, as JSON data."""
        rows = [{name: _convert_arrays(value) for name, value in row.items()} for row in model_input.to_dict("records")]
        with dspy.context(lm=self._select_lm(), adapter=self.adapter):
            outputs = [self.program(**row) for row in rows]
        return json.loads(dumps([item.toDict() if isinstance(item, dspy.Example) else item for item in outputs]))

    def get_raw_model(self) -> dspy.Module:
        return self.program

    def _select_lm(self) -> dspy.BaseLM:
        """Prefer the process's own LM if it is the same model, because it can hold a key."""
        configured_lm = dspy.settings.lm
        if self.lm is not None and getattr(configured_lm, "model", None) != self.lm.model:
            return self.lm
        if configured_lm is None:
            raise InputError(
                "The model was logged without its LM. Call dspy.configure(lm=...) first, or log it again with "
                "log_model(create_lm=...)."
            )
        return configured_lm


def _load_pyfunc(data_path: str) -> ProgramModel:
    source = Path(data_path, SOURCE_FILE_NAME).read_text(encoding="utf-8")
    return ProgramModel(source, json.loads(Path(data_path, STATE_FILE_NAME).read_bytes()))


def _convert_arrays(value: Any) -> Any:
    """MLflow passes a list as a NumPy array."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {name: _convert_arrays(item) for name, item in value.items()}
    return list(map(_convert_arrays, value)) if isinstance(value, list) else value
