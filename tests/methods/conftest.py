import pytest

from dspy_hbbops.surrogates import fitting


@pytest.fixture
def short_fits(monkeypatch):
    """For tests that do not depend on how long a model trains."""
    monkeypatch.setattr(fitting, "MAX_EPOCHS", 3)
    monkeypatch.setattr(fitting, "MAX_LBFGS_STEPS", 3)
