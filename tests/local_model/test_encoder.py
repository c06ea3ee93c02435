import sys

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoConfig, AutoModel

from dspy_hbbops import InputError
from dspy_hbbops.local_model import engine
from dspy_hbbops.surrogates import encoders
from dspy_hbbops.surrogates.encoders import Encoder
from dspy_hbbops.surrogates.model_loading import MODEL_LOADING_LOCK
from tests.local_model.random_models import save_random_model

pytestmark = pytest.mark.slow


def test_encoder_uses_the_accelerator_and_matches_the_cpu(tmp_path):
    directory = save_random_model(tmp_path, "bert", AutoModel)
    texts = ["My card has not arrived.", "Hi", "What is the exchange rate? " * 5]
    vectors = Encoder(directory).encode_batch(texts)
    np.testing.assert_allclose(vectors, SentenceTransformer(directory, device="cpu").encode(texts), atol=1e-4)
    model = encoders._load_model(directory).func.__self__
    assert (model.device.type == "cuda") == torch.cuda.is_available()


def test_encoder_in_child_process_matches_this_process(tmp_path, monkeypatch):
    directory = save_random_model(tmp_path / "model", "bert", AutoModel)
    texts = ["My card has not arrived.", "Hi"]
    expected_vectors = Encoder(directory).encode_batch(texts)
    monkeypatch.delitem(sys.modules, "sentence_transformers")
    monkeypatch.setattr(encoders, "_load_model", None)
    vectors = Encoder(directory, in_child_process=True).encode_batch(texts)
    np.testing.assert_allclose(vectors, expected_vectors, atol=1e-5)
    with pytest.raises(InputError, match="Cannot load encoder="):
        Encoder(tmp_path, in_child_process=True)


def test_encoder_rejects_directory_without_model(tmp_path):
    with pytest.raises(InputError, match="Cannot load encoder="):
        Encoder(tmp_path)


def test_encoder_does_not_retry_without_network(monkeypatch):
    import httpx2
    import huggingface_hub

    requests = []

    def refuse_connection(request):
        requests.append(request)
        raise httpx2.ConnectError("network is unreachable")

    monkeypatch.setattr(
        huggingface_hub.utils._http, "_GLOBAL_CLIENT", httpx2.Client(transport=httpx2.MockTransport(refuse_connection))
    )
    with pytest.raises(InputError, match="network is unreachable"):
        Encoder("example/not-in-the-cache")
    assert [request.method for request in requests].count("HEAD") == 1


def test_encoder_and_local_model_load_under_one_lock(monkeypatch, tmp_path):
    """Concurrent first imports of transformers raise ImportError."""
    lock_states = []

    def record_lock_state(*arguments):
        lock_states.append(MODEL_LOADING_LOCK._is_owned())
        return lambda texts: np.ones((len(texts), 2))

    monkeypatch.setattr(encoders, "_load_model", record_lock_state)
    monkeypatch.setattr(engine, "_create_decoder", record_lock_state)
    monkeypatch.setattr(AutoConfig, "from_pretrained", record_lock_state)
    local_engine = engine.LocalEngine(str(tmp_path))
    Encoder("name")
    engine._load_decoder(local_engine)
    engine._read_context_window(local_engine.name)
    assert lock_states == [True, True, True]
