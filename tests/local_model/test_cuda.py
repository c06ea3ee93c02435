"""Checks that need a CUDA device. Most tests of test_engine.py also run on one, if there is one."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import dspy
import numpy as np
import pytest
import torch
from dspy import lm15
from sentence_transformers import SentenceTransformer
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from dspy_hbbops import BriefAdapter, load_program, local_lm, save_program
from dspy_hbbops.local_model.decoding import Decoder
from dspy_hbbops.local_model.engine import _load_decoder
from dspy_hbbops.local_model.reply import Reply
from dspy_hbbops.surrogates.encoders import DEFAULT_ENCODER, Encoder
from tests.local_model.random_models import ARCHITECTURE_OPTIONS, save_random_model
from tests.retrieval.topic_task import create_topic_examples
from tests.support.compiling import GROWING, CompileHarness, read_journal_calls

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

DEVICE = "cuda"
MAX_TOKENS = 16
SYSTEM_TEXTS = ("You answer in one word. " * 20, "You answer in French, at length. " * 20)
CHATS = [(system, f"What follows {3**exponent}?") for exponent in range(8) for system in SYSTEM_TEXTS]
COLORS = ("red", "green", "gray", "blue", "black")
SMOLLM2_135M_SHAPE = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "initializer_range": 0.04,
}


@pytest.fixture(scope="module", params=[*ARCHITECTURE_OPTIONS, "smollm2-135m"])
def model_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    if request.param in ARCHITECTURE_OPTIONS:
        return save_random_model(directory, request.param)
    return save_random_model(directory, "llama", **SMOLLM2_135M_SHAPE)


def load_reference(directory, dtype, device=DEVICE):
    return AutoTokenizer.from_pretrained(directory), AutoModelForCausalLM.from_pretrained(directory, dtype=dtype).to(
        device
    )


def tokenize_chat(tokenizer, chat):
    messages = [{"role": role, "content": text} for role, text in zip(("system", "user"), chat, strict=True)]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=False)["input_ids"]


def generate_text(tokenizer, model, prompt, **options):
    tokens = model.generate(torch.tensor([prompt], device=model.device), max_new_tokens=MAX_TOKENS, **options)
    return tokenizer.decode(tokens[0, len(prompt) :]).removesuffix(tokenizer.eos_token)


def send_chats(directory, dtype, **config):
    """Send CHATS concurrently, so that they share forward passes and prefixes."""
    lm = local_lm(directory, device=DEVICE, dtype=dtype, cache=False)

    def send_chat(chat):
        messages = (lm15.Message.user(chat[1]),)
        request_config = lm15.Config(max_tokens=MAX_TOKENS, **config)
        return lm(lm15.Request(model=lm.model, system=chat[0], messages=messages, config=request_config)).text

    with ThreadPoolExecutor(len(CHATS)) as executor:
        return list(executor.map(send_chat, CHATS))


def test_float32_replies_match_generate(model_directory):
    tokenizer, model = load_reference(model_directory, "float32")
    expected_replies = [generate_text(tokenizer, model, tokenize_chat(tokenizer, chat)) for chat in CHATS]
    assert send_chats(model_directory, "float32") == expected_replies


def test_bfloat16_tokens_are_as_accurate_as_those_of_generate(model_directory, monkeypatch):
    """Rounding can change a near tie, so both are compared with the best token under float32, given their own text."""
    _, exact_model = load_reference(model_directory, "float32")
    _, model = load_reference(model_directory, "bfloat16")
    prompts = {}
    sampled_tokens = {}
    generate = Decoder.generate
    add_token = Reply.add_token

    def record_prompt(decoder, reply, prompt, prefix_length):
        prompts[reply] = prompt
        generate(decoder, reply, prompt, prefix_length)

    def record_token(reply, token):
        sampled_tokens.setdefault(reply, []).append(token)
        return add_token(reply, token)

    @torch.inference_mode()
    def compute_regrets(prompt, tokens):
        """Return how far each token's float32 logit is below the best one, in deviations of the logits."""
        logits = exact_model(torch.tensor([prompt + tokens[:-1]], device=DEVICE)).logits[0, len(prompt) - 1 :]
        return ((logits.amax(-1) - logits[range(len(tokens)), tokens]) / logits.std()).tolist()

    monkeypatch.setattr(Decoder, "generate", record_prompt)
    monkeypatch.setattr(Reply, "add_token", record_token)
    send_chats(model_directory, "bfloat16")
    regrets = []
    reference_regrets = []
    for reply, prompt in prompts.items():
        tokens = model.generate(torch.tensor([prompt], device=DEVICE), max_new_tokens=MAX_TOKENS)[0, len(prompt) :]
        regrets += compute_regrets(prompt, sampled_tokens[reply])
        reference_regrets += compute_regrets(prompt, tokens.tolist())
    assert np.mean(regrets) <= 2 * np.mean(reference_regrets) + 0.005


def test_seeded_samples_match_generate(model_directory):
    """The engine samples on the CPU, so the reference runs there to draw the same random numbers."""
    tokenizer, model = load_reference(model_directory, "float32", device="cpu")
    options = {"temperature": 0.8, "top_k": 20, "top_p": 0.9}
    expected_replies = []
    with torch.random.fork_rng():
        for chat in CHATS:
            torch.manual_seed(3)
            prompt = tokenize_chat(tokenizer, chat)
            expected_replies.append(generate_text(tokenizer, model, prompt, do_sample=True, **options))
    assert send_chats(model_directory, "float32", seed=3, **options) == expected_replies


def test_forced_json_matches_constrained_generate(model_directory):
    tokenizer, model = load_reference(model_directory, "float32")
    choices = [tokenizer.encode(color + tokenizer.eos_token, add_special_tokens=False) for color in COLORS]

    def generate_object(chat):
        prompt = tokenize_chat(tokenizer, chat) + tokenizer.encode('{\n  "color": "', add_special_tokens=False)

        def list_allowed_tokens(batch_index, tokens):
            value = tokens[len(prompt) :].tolist()
            return [choice[len(value)] for choice in choices if choice[: len(value)] == value]

        return {"color": generate_text(tokenizer, model, prompt, prefix_allowed_tokens_fn=list_allowed_tokens)}

    schema = {"type": "object", "properties": {"color": {"type": "string", "enum": list(COLORS)}}}
    replies = send_chats(model_directory, "float32", response_format={"type": "json_schema", "schema": schema})
    assert list(map(json.loads, replies)) == list(map(generate_object, CHATS))


@pytest.mark.model
def test_default_encoder_matches_the_cpu():
    texts = ["My card has not arrived.", "Hi", "What is the exchange rate? " * 20]
    expected_vectors = SentenceTransformer(DEFAULT_ENCODER, device="cpu").encode(texts)
    np.testing.assert_allclose(Encoder().encode_batch(texts), expected_vectors, atol=1e-4)


def test_compile_with_retrieval_uses_the_default_device_and_dtype(tmp_path):
    class Label(dspy.Signature):
        text: str = dspy.InputField()
        answer: Literal["label0", "label1"] = dspy.OutputField()

    lm = local_lm(save_random_model(tmp_path / "lm", "llama", max_position_embeddings=8192), cache=False)
    examples = [example for example in create_topic_examples(640) if example.answer in ("label0", "label1")]
    options = GROWING | {"max_reflection_calls": 0, "max_metric_calls": 200, "retrieval": True, "run_dir": "run"}
    encoder_directory = save_random_model(tmp_path / "encoder", "bert", AutoModel)
    with dspy.context(lm=lm, adapter=BriefAdapter()):
        run = CompileHarness(dspy.Predict(Label), examples, lm=lm, encoder=encoder_directory, **options).run()
        save_program(run.program, "program.json")
        assert load_program("program.json", dspy.Predict(Label))(text="topic 1 item 1").answer in ("label0", "label1")
    model = _load_decoder(lm.engine)._model
    assert model.device.type == DEVICE
    assert any(key.startswith("retrieval:") for key in read_journal_calls("run"))
    outcomes = run.result.report.state.history.evaluations.values()
    assert not any(outcome.failure for row in outcomes for outcome in row.values())
