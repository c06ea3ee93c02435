"""Loading a transformers model during a run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Neither importing transformers nor loading a model is thread-safe, and the encoder loads in a background thread.
MODEL_LOADING_LOCK = threading.RLock()


@contextmanager
def disable_loading_progress() -> Iterator[None]:
    """Hide the weight-loading progress bar, which would garble the run's own."""
    from transformers.utils.logging import set_tqdm_hook

    previous_hook = set_tqdm_hook(lambda tqdm, args, kwargs: tqdm(*args, **{**kwargs, "disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)
