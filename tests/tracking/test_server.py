import shutil

import mlflow
import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.reports import run_search

pytestmark = pytest.mark.slow

PAGE_TIMEOUT_MILLISECONDS = 90_000


def test_server_receives_run_and_its_password_is_not_shown(server_url, track_to, capfd, get_warnings):
    track_to(server_url.replace("://", "://me:a-long-password@"))
    experiment = mlflow.set_experiment("served")
    result = run_search(mlflow=True)
    client = mlflow.MlflowClient(server_url)
    run = client.get_run(result.mlflow_run_id)
    assert get_warnings() == []
    assert run.info.status == "FINISHED"
    assert run.info.experiment_id == experiment.experiment_id
    assert run.info.artifact_uri.startswith("mlflow-artifacts:")
    assert len(client.list_artifacts(run.info.run_id, "plots")) == 5
    assert result.mlflow_uri == server_url
    assert "a-long-password" not in "".join([*capfd.readouterr(), repr(result), str(run.to_dictionary())])


@pytest.mark.browser
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs `chromium` on the PATH")
def test_printed_link_opens_run_with_its_fidelity_levels(server_url, track_to, without_report):
    track_to(server_url)
    result = run_search(mlflow=True)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1400, "height": 2400})
        page.set_default_timeout(PAGE_TIMEOUT_MILLISECONDS)
        page.route(lambda url: not url.startswith(server_url), lambda route: route.abort())
        # The UI's assistant panel would make the server look for LM providers.
        page.route("**/ajax-api/**/assistant/**", lambda route: route.abort())
        page.goto(repr(result).split()[-1])
        page.get_by_role("tab", name="Model metrics").click()
        for level in sorted({step.level for step in result.report.state.steps}):
            heading = page.get_by_text(f"fidelity_{level:02}_examples", exact=True)
            expect(heading.first).to_be_attached(timeout=PAGE_TIMEOUT_MILLISECONDS)
