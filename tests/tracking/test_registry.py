import pytest

from dspy_hbbops.core.space import PredictorChoices, SearchSpace
from tests.support.reports import build_result, run_search

pytestmark = pytest.mark.slow


def test_register_prompt_adds_version_linked_to_run(client, without_report):
    result = run_search(mlflow=True)
    versions = [version for _ in range(2) for version in result.register_prompt("winner")]
    assert [version.version for version in versions] == [1, 2]
    assert client.load_prompt("prompts:/winner/2").template == result.best.text
    assert "winner" in client.get_run(result.mlflow_run_id).data.tags["mlflow.linkedPrompts"]


def test_register_prompt_adds_entry_for_each_predictor(client):
    instructions = {"steps[0].predict": "Draft.", "check": "Check."}
    space = SearchSpace([PredictorChoices.from_values(name, [text], [[]]) for name, text in instructions.items()])
    versions = build_result(space, [(0, 0, 0, 0)], 2, lambda *_: 1).register_prompt("qa")
    templates = {version.name: version.template for version in versions}
    assert templates == {"qa.steps_0_.predict": "Draft.", "qa.check": "Check."}
