import asyncio
import copy
import functools
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import dspy
import pytest
import torch
from dspy import lm15
from dspy.utils.exceptions import ContextWindowExceededError, LMConfigurationError, LMError, LMUnsupportedFeatureError
from transformers import AutoModelForCausalLM, AutoTokenizer

from dspy_hbbops.local_model import decoding
from dspy_hbbops.local_model.attention import SequenceCache, group_sequences
from dspy_hbbops.local_model.engine import _load_decoder, local_lm
from dspy_hbbops.local_model.linear import Int8Linear
from dspy_hbbops.local_model.packed_model import PackedModel
from tests.local_model.random_models import ARCHITECTURE_OPTIONS, save_random_model
from tests.support.waiting import WAIT_SECONDS

pytestmark = pytest.mark.slow
requires_avx = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="int8 needs an x86 CPU"
)

PRETRAINED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]
MAX_TOKENS = 6
CHATS = [
    (system * 8, question)
    for question in ("What color is grass?", "Name an animal with eight arms.")
    for system in ("You answer in one word. ", "You answer in French, at length. ")
]


@pytest.fixture(scope="module")
def model_directories(tmp_path_factory):
    return {name: save_random_model(tmp_path_factory.mktemp(name), name) for name in ARCHITECTURE_OPTIONS}


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param


@pytest.fixture(scope="module")
def lm(model_directories, device):
    return local_lm(model_directories["llama"], max_tokens=MAX_TOKENS, device=device, dtype="float32", cache=False)


@pytest.fixture(scope="module")
def expected_replies(model_directories, device):
    return generate_reference_replies(model_directories["llama"], device)


@pytest.fixture
def forward_sizes(monkeypatch):
    """For each forward pass, the number of new tokens of each sequence."""
    sizes = []
    forward = PackedModel.forward

    def record_forward(self, caches, new_tokens):
        sizes.append([len(tokens) for tokens in new_tokens])
        return forward(self, caches, new_tokens)

    monkeypatch.setattr(PackedModel, "forward", record_forward)
    return sizes


@functools.cache
def generate_reference_replies(name, device):
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32").to(device)
    replies = []
    for system, question in CHATS:
        chat = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
        ).to(device)
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)[0, length:]
        replies.append((tokenizer.decode(tokens).removesuffix(tokenizer.eos_token), length, len(tokens)))
    return replies


def send_chat(lm, chat):
    system, question = chat
    config = lm15.Config(max_tokens=MAX_TOKENS)
    response = lm(lm15.Request(model=lm.model, system=system, messages=(lm15.Message.user(question),), config=config))
    return response.text, response.usage.input_tokens, response.usage.output_tokens


def send_chats_in_one_batch(lm):
    """Block the decoder's thread until every call is queued."""
    decoder = _load_decoder(lm.engine)

    def wait_for_calls():
        while len(decoder._calls) < len(CHATS):
            threading.Event().wait(0.001)

    decoder._executor.submit(wait_for_calls)
    with ThreadPoolExecutor(len(CHATS)) as executor:
        return list(executor.map(functools.partial(send_chat, lm), CHATS))


def test_engine_matches_generate_and_processes_prefix_once(lm, expected_replies, forward_sizes):
    assert [send_chat(lm, chat) for chat in CHATS] == expected_replies
    assert sum(map(sum, forward_sizes)) < sum(length for _, length, _ in expected_replies)


@pytest.mark.parametrize("architecture", ARCHITECTURE_OPTIONS)
def test_engine_matches_generate_in_a_batch(model_directories, architecture, device, forward_sizes):
    lm = local_lm(model_directories[architecture], device=device, dtype="float32", cache=False)
    assert send_chats_in_one_batch(lm) == generate_reference_replies(model_directories[architecture], device)
    assert max(map(len, forward_sizes)) == len(CHATS)


def test_engine_matches_generate_with_eviction_and_chunking(lm, expected_replies, monkeypatch):
    decoder = _load_decoder(lm.engine)
    monkeypatch.setattr(decoder, "_prefix_cache", decoding.PrefixCache(decoder._model, max_bytes=0))
    monkeypatch.setattr(decoding, "MAX_TOKENS_PER_STEP", 37)
    assert send_chats_in_one_batch(lm) == expected_replies
    assert len(decoder._prefix_cache._entries) == 1


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), pytest.param("int8", 0.2, marks=requires_avx)])
def test_packed_model_approximates_float32_logits(model_directories, device, dtype, tolerance):
    tokens = [list(range(3, 40)), list(range(50, 60))]
    devices = {"float32": device, dtype: "cpu" if dtype == "int8" else device}
    expected_logits, logits = (
        PackedModel(model_directories["llama"], devices[name], name).forward([SequenceCache(), SequenceCache()], tokens)
        for name in devices
    )
    assert 0 < (logits - expected_logits).norm() < tolerance * expected_logits.norm()


def test_attention_groups_share_prefix_until_suffixes_outgrow_it():
    prefixes = [{0: torch.zeros(2, 1, 10, 4)} for _ in range(2)]
    caches = [SequenceCache(10, prefixes[index]) for index in (0, 0, 0, 1)]
    assert [group.token_counts for group in group_sequences(caches, [4, 5, 2, 1])] == [[4, 5], [2], [1]]


@requires_avx
def test_int8_linear_ignores_outliers_in_other_tokens():
    linear = Int8Linear(torch.nn.Linear(32, 8))
    inputs = torch.linspace(-1, 1, 64).reshape(1, 2, 32)
    expected = linear(inputs)[0, 0]
    inputs[0, 1, 0] = 1e4
    assert torch.equal(linear(inputs)[0, 0], expected)


def test_engine_rejects_int8_on_a_gpu(model_directories):
    with pytest.raises(LMConfigurationError, match="dtype='int8'"):
        local_lm(model_directories["llama"], device="cuda", dtype="int8", cache=False)("Hi")


@pytest.mark.model
def test_engine_fills_schema_with_pretrained_model():
    class Capital(dspy.Signature):
        country: str = dspy.InputField()
        capital: str = dspy.OutputField()
        continent: Literal["Europe", "East Asia", "East Africa"] = dspy.OutputField()

    predict = dspy.Predict(Capital)
    predict.demos = [{"country": "Japan", "capital": "Tokyo", "continent": "East Asia"}]
    with dspy.context(lm=local_lm(PRETRAINED_MODEL, cache=False), adapter=dspy.JSONAdapter()):
        assert predict(country="France").toDict() == {"capital": "Paris", "continent": "Europe"}


def test_engine_defaults_to_the_accelerator(model_directories):
    model = PackedModel(model_directories["llama"], device=None, dtype=None)
    assert (model.device.type == "cuda") == torch.cuda.is_available()


def test_engine_samples_without_the_global_generator(lm):
    state = torch.get_rng_state()
    assert lm("Hi", temperature=2.0) != lm("Hi", temperature=2.0)
    assert lm("Hi", temperature=2.0, seed=3) == lm("Hi", temperature=2.0, seed=3)
    assert lm("Hi", temperature=2.0, top_k=1) == lm("Hi")
    assert lm("Hi", temperature=2.0, top_p=1e-6) == lm("Hi")
    assert torch.equal(torch.get_rng_state(), state)


def test_engine_serves_async_calls(lm):
    assert asyncio.run(lm.acall("Hi")) == lm("Hi")


def test_engine_reports_context_window(lm, tmp_path):
    assert lm.engine.context_window == 1024
    assert local_lm(str(tmp_path)).engine.context_window is None


def test_engine_rejects_long_prompt(lm):
    with pytest.raises(ContextWindowExceededError, match="1,024"):
        lm("word " * 300)


def test_engine_rejects_image(lm):
    image = lm15.ImagePart(media_type="image/png", data="AAAA")
    with pytest.raises(LMUnsupportedFeatureError, match="only text"):
        lm(lm15.Request(model=lm.model, messages=(lm15.Message.user(image),)))


def test_engine_reports_missing_model(tmp_path):
    with pytest.raises(LMConfigurationError, match="Cannot load"):
        local_lm(str(tmp_path), cache=False)("Hi")


def test_decoder_recovers_after_failed_batch(lm, expected_replies, monkeypatch):
    def raise_memory_error(*_):
        raise MemoryError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(PackedModel, "forward", raise_memory_error)
        with pytest.raises(LMError, match="out of memory"):
            send_chats_in_one_batch(lm)
    assert send_chat(lm, CHATS[0]) == expected_replies[0]


def test_engine_copies_share_weights(lm):
    assert copy.deepcopy(lm).engine is lm.engine
    pickled = pickle.dumps(lm.engine)
    assert len(pickled) < 1000
    restored_lm = dspy.LM.load_state(lm.dump_state(), allow_custom_lm_class=True)
    for engine in (pickle.loads(pickled), restored_lm.engine):
        assert _load_decoder(engine) is _load_decoder(lm.engine)


def test_engine_loads_lazily_and_exits_on_interrupt(model_directories):
    script = f"""
import signal, sys, threading
from dspy_hbbops.local_model.engine import local_lm, _load_decoder
lm = local_lm({model_directories["llama"]!r}, max_tokens=100_000, cache=False)
assert not {{"torch", "transformers"}} & set(sys.modules)
decoder = _load_decoder(lm.engine)
decoder.end_tokens.clear()
decoder.context_window = 100_000
threading.Thread(target=lm, args=["Hi"]).start()
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.5)
    lm("Hello")
except KeyboardInterrupt:
    sys.exit(130)
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=WAIT_SECONDS)
    assert process.returncode == 130, process.stderr
