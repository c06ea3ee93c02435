import enum
import json
import re
import urllib.request
from pathlib import Path
from typing import Literal

import dspy
import mlflow
import pydantic
import pytest

from dspy_hbbops import BriefAdapter, InputError, local_lm
from dspy_hbbops.teleprompt.candidates.retrieval_index import build_nearest_neighbor_program
from dspy_hbbops.teleprompt.serving.source_writer import SourceWriter, UnsupportedValue
from tests.support import scripted
from tests.support.chat_server import API_KEY, start_chat_server
from tests.support.compiling import CompileHarness, encode_lengths
from tests.support.reports import run_search
from tests.tracking.helpers import start_mlflow_server

ROWS = [{"number": str(number)} for number in range(900, 912)]
DIGITS = re.compile(r"\d+")
CLIENT = object()


class Parity(dspy.Signature):
    """Answer."""

    number: str = dspy.InputField(desc="digits")
    answer: Literal["odd", "even"] = dspy.OutputField()


class Color(enum.Enum):
    RED = "red"


class Item(pydantic.BaseModel):
    color: Color = Color.RED


def extract_digits(text):
    return DIGITS.search(text)[0]


class Pipeline(dspy.Module):
    def __init__(self, suffix=""):
        self.suffix = suffix
        self.classify = dspy.ChainOfThought(Parity)

    def forward(self, number):
        return self.classify(number=extract_digits(number) + self.suffix)


def create_suffixed_pipeline():
    return Pipeline(suffix="0")


def use_client():
    return CLIENT


def compile_program(student=None, **options):
    options = {"max_metric_calls": 40, "instructions": [scripted.GOOD_INSTRUCTION], "num_instructions": None, **options}
    return CompileHarness(student, scripted.create_examples(30), **options).run()


def predict_rows(program, lm):
    with dspy.context(lm=lm):
        return [json.loads(dspy.utils.json_utils.dumps(program(**row).toDict())) for row in ROWS]


def record_requests(predict):
    """Return the requests that `predict(lm)` sends, which are equal only for equal prompts."""
    lm = scripted.create_scripted_lm()
    with dspy.context(lm=lm):
        predict(lm)
    return lm.engine.requests


def rebuild_value(value):
    writer = SourceWriter(code_paths=[])
    namespace = {"__name__": __name__}
    exec(writer.format_module({"create_value": writer.format_value(value)}), namespace)
    return namespace["create_value"]()


@pytest.mark.slow
def test_served_model_predicts_as_program_and_stores_no_key(client, without_report, monkeypatch):
    with start_chat_server() as chat_server:
        lm = chat_server.lm()
        harness = compile_program(Pipeline(), lm=lm, mlflow=True)
        request_count = chat_server.request_count
        model_uri = harness.result.log_model("parity")
        assert chat_server.request_count == request_count
        monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
        with start_mlflow_server(["models", "serve", "-m", model_uri, "--env-manager", "local"], Path.cwd()) as url:
            body = json.dumps({"dataframe_records": ROWS}).encode()
            request = urllib.request.Request(f"{url}/invocations", body, {"Content-Type": "application/json"})
            with urllib.request.urlopen(request) as response:
                assert json.load(response)["predictions"] == predict_rows(harness.program, lm)
    paths = [path for path in Path(mlflow.artifacts.download_artifacts(model_uri)).rglob("*") if path.is_file()]
    assert {path.suffix for path in paths} <= {"", ".json", ".py", ".txt", ".yaml"}
    assert not any(API_KEY.encode() in path.read_bytes() for path in [*paths, Path("store.db")])
    assert mlflow.models.get_model_info(model_uri).run_id == harness.result.mlflow_run_id
    assert client.get_logged_model(model_uri.removeprefix("models:/")).source_run_id == harness.result.mlflow_run_id


@pytest.mark.slow
@pytest.mark.parametrize(
    ("student", "options"),
    [
        (dspy.Predict("number -> answer", temperature=0.3), {}),
        (dspy.ChainOfThought(Parity), {}),
        (create_suffixed_pipeline(), {"create_student": create_suffixed_pipeline}),
    ],
    ids=["Predict", "ChainOfThought", "create_student"],
)
def test_loaded_model_sends_requests_of_program(client, student, options):
    harness = compile_program(student)
    model = mlflow.pyfunc.load_model(harness.result.log_model(**options))
    expected_requests = record_requests(lambda lm: predict_rows(harness.program, lm))
    assert record_requests(lambda _: model.predict(ROWS)) == expected_requests
    assert model.metadata.signature.inputs.input_names() == ["number"]
    assert "answer" in model.metadata.signature.outputs.input_names()
    assert model.input_example.to_dict("records") == [{"number": "0"}]


@pytest.mark.slow
def test_loaded_model_retrieves_same_demos(client):
    harness = compile_program(encoder=encode_lengths)
    program = build_nearest_neighbor_program(harness.student, harness.trainset, count=3, encoder=encode_lengths)
    model = mlflow.pyfunc.load_model(harness.result.log_model(program=program))
    requests = record_requests(lambda _: model.predict(ROWS))
    assert requests == record_requests(lambda lm: predict_rows(program, lm))
    assert len({turns[:-1] for _, turns in requests}) > 1


@pytest.mark.slow
def test_loaded_model_keeps_adapter_and_lms_of_predictors(client):
    class Chain(dspy.Module):
        def __init__(self):
            self.first = dspy.Predict("number -> answer")
            self.second = dspy.Predict("number -> answer")

    with dspy.context(adapter=dspy.XMLAdapter(use_native_function_calling=True)):
        harness = compile_program()
    program = Chain()
    program.first.lm = dspy.LM("openai/small", temperature=0.5, api_key=API_KEY)
    program.second.lm = dspy.LM("openai/large")
    model = mlflow.pyfunc.load_model(harness.result.log_model(program=program))._model_impl
    assert model.adapter.use_native_function_calling
    assert (model.lm.model, model.lm.kwargs["temperature"]) == ("openai/small", 0.5)
    assert "api_key" not in model.lm.kwargs
    assert model.program.second.lm.model == "openai/large"


@pytest.mark.slow
def test_log_model_rejects_constructor_with_other_defaults():
    with pytest.raises(InputError, match=r"differs in \['self.suffix'\].*create_student"):
        compile_program(create_suffixed_pipeline()).result.log_model()


@pytest.mark.parametrize(
    "settings", [{"api_base": "http://me:hunter2222@127.0.0.1/v1"}, {"extra_headers": {"X-Auth": "header-12345"}}]
)
@pytest.mark.slow
def test_log_model_rejects_credential_in_lm_settings(settings):
    program = scripted.create_program()
    program.lm = dspy.LM("openai/small", **settings)
    with pytest.raises(InputError, match=r"credential.*create_lm"):
        compile_program().result.log_model(program=program)


@pytest.mark.slow
def test_log_model_rejects_credential_in_code_paths(client, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "search-key-12345")
    Path("search_tool.py").write_text('KEY = "search-key-12345"')
    with pytest.raises(InputError, match=r"search_tool\.py in code_paths contains a credential"):
        compile_program().result.log_model(code_paths=["search_tool.py"])
    assert client.search_logged_models(["0"]) == []


def test_log_model_rejects_result_without_program():
    with pytest.raises(InputError, match="no program"):
        run_search(max_calls=40).log_model()


@pytest.mark.parametrize(
    "value",
    [
        {"a": (1, -float("inf")), 2: frozenset({"'\n"})},
        dict[str, list[int | None]],
        Literal["a", 1],
        re.compile("a+", re.IGNORECASE),
        BriefAdapter,
    ],
    ids=repr,
)
def test_source_writer_recreates_value(value):
    assert rebuild_value(value) == value


def test_source_writer_recreates_signature_with_own_types():
    class Extract(dspy.Signature):
        """Extract items."""

        limit: int = dspy.InputField(default=3, ge=1)
        items: list[Item] = dspy.OutputField(desc="all of them", max_length=5)

    rebuilt = rebuild_value(Extract)
    assert dspy.XMLAdapter().format(rebuilt, [], {"limit": 2}) == dspy.XMLAdapter().format(Extract, [], {"limit": 2})
    assert rebuilt.fields["limit"].default == 3


def test_source_writer_recreates_local_lm():
    lm = local_lm("some/model", max_tokens=20, dtype="float32")
    rebuilt = rebuild_value(lm)
    assert (rebuilt.model, rebuilt.engine, rebuilt.kwargs) == (lm.model, lm.engine, lm.kwargs)


def test_source_writer_names_unsupported_global():
    with pytest.raises(UnsupportedValue, match="global CLIENT: an instance of object"):
        rebuild_value(use_client)


def test_source_writer_imports_from_code_paths():
    writer = SourceWriter(code_paths=[Path(scripted.__file__).parent])
    assert writer.format_value(scripted.get_parity) == "tests.support.scripted.get_parity"
