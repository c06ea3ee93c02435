import pytest

from tests.support.compiling import CompileHarness


@pytest.fixture(scope="session")
def reference_run(tmp_path_factory):
    """The default small compile on one thread, with no fault."""
    return CompileHarness(num_threads=1, run_dir=tmp_path_factory.mktemp("reference")).run()


@pytest.fixture
def disable_plots(monkeypatch):
    """Drawing the MLflow report takes longer than a small compile."""
    monkeypatch.setattr("dspy_hbbops.reporting.plots.build_plots", lambda result: {})
