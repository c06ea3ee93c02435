import asyncio
import copy
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import dspy
import numpy as np
import pytest

from dspy_hbbops import InputError
from dspy_hbbops.surrogates import vector_search
from dspy_hbbops.teleprompt import demo_index
from dspy_hbbops.teleprompt.candidates.retrieval_index import build_nearest_neighbor_program
from dspy_hbbops.teleprompt.demo_retriever import get_retriever
from dspy_hbbops.teleprompt.prompt_tokens import estimate_demo_tokens
from tests.retrieval.topic_task import (
    create_topic_examples,
    create_topic_lm,
    create_topic_program,
    encode_topics,
    get_requested_items,
    list_item_numbers,
)

QUERY = "topic 3 item 99"
EXPECTED_ITEMS = [35, 51, 99]


def create_retrieving_program(student=None, examples=None, encoder=encode_topics):
    student = create_topic_program() if student is None else student
    return build_nearest_neighbor_program(student, examples or create_topic_examples(64), count=2, encoder=encoder)


def test_retriever_puts_nearest_demo_last():
    assert get_requested_items(create_retrieving_program(), QUERY) == EXPECTED_ITEMS


def test_retriever_excludes_input_and_its_duplicates():
    duplicate = dspy.Example(text=" TOPIC 3  item 51", answer="label3")
    program = create_retrieving_program(examples=[duplicate, *create_topic_examples(64)])
    assert get_requested_items(program, "topic 3 item 51") == [19, 35, 51]


def test_retriever_uses_inputs_computed_inside_the_program():
    class Wrapper(dspy.Module):
        def __init__(self):
            self.steps = [dspy.ChainOfThought("text -> answer")]

        def forward(self, text):
            return self.steps[0](text=text.replace("topic 5", "topic 3"))

    assert get_requested_items(create_retrieving_program(Wrapper()), "topic 5 item 99") == EXPECTED_ITEMS


def test_retriever_keeps_predictor_subclass():
    class LowercasePredict(dspy.Predict):
        def forward(self, text):
            return super().forward(text=text.lower())

    program = create_retrieving_program(LowercasePredict("text -> answer"))
    assert get_requested_items(program, QUERY.upper()) == EXPECTED_ITEMS


def test_retriever_works_inside_best_of_n():
    student = dspy.BestOfN(create_topic_program(), N=1, reward_fn=lambda *_: 1.0, threshold=1.0)
    assert get_requested_items(create_retrieving_program(student), QUERY) == EXPECTED_ITEMS


def test_retriever_works_in_async_calls():
    lm = create_topic_lm()

    class AsyncEngine:
        async def complete(self, request):
            return lm.engine.complete(request)

    with dspy.context(lm=dspy.LM("scripted", engine=lm.engine, async_engine=AsyncEngine(), cache=False)):
        asyncio.run(create_retrieving_program().acall(text=QUERY))
    assert list_item_numbers(lm.engine.requests[0][1]) == EXPECTED_ITEMS


def test_retriever_gives_each_thread_its_own_demos():
    program = create_retrieving_program()
    program.set_lm(create_topic_lm())
    examples = create_topic_examples(32, start=100)
    with ThreadPoolExecutor(8) as executor:
        answers = list(executor.map(lambda example: program(text=example.text).answer, examples))
    assert answers == [example.answer for example in examples]


@pytest.mark.parametrize("copy_program", [copy.deepcopy, lambda value: cloudpickle.loads(cloudpickle.dumps(value))])
def test_retriever_survives_copying(copy_program):
    assert get_requested_items(copy_program(create_retrieving_program()), QUERY) == EXPECTED_ITEMS


def test_retriever_is_removed_by_reset():
    program = create_retrieving_program().reset_copy()
    assert type(program) is dspy.Predict
    assert get_requested_items(program, QUERY) == [99]


def test_retriever_drops_farther_demos_over_token_limit():
    retriever = get_retriever(create_retrieving_program())
    nearest = retriever({"text": QUERY})[-1]
    max_tokens = estimate_demo_tokens(retriever.signature, nearest)
    assert dataclasses.replace(retriever, max_tokens=max_tokens)({"text": QUERY}) == [nearest]


def test_index_embeds_each_demo_once_in_batches(monkeypatch):
    monkeypatch.setattr(demo_index, "BATCH_SIZE", 30)
    batch_sizes = []

    def record_batch(texts):
        batch_sizes.append(sum("topic" in text for text in texts))
        return encode_topics(texts)

    get_requested_items(create_retrieving_program(encoder=record_batch), QUERY)
    assert batch_sizes == [0, 30, 30, 4, 1]


def test_index_embeds_repeated_input_once():
    encoded_texts = []
    program = create_retrieving_program(encoder=lambda texts: encoded_texts.extend(texts) or encode_topics(texts))
    assert get_requested_items(program, QUERY) == get_requested_items(program, QUERY)
    assert encoded_texts.count(QUERY) == 1


def test_index_rejects_examples_that_differ_only_in_images():
    examples = [dspy.Example(photo=dspy.Image(f"data:image/png;base64,AAA{letter}"), answer=letter) for letter in "AB"]
    with pytest.raises(InputError, match="text inputs"):
        create_retrieving_program(dspy.Predict("photo: dspy.Image -> answer"), examples)


@pytest.mark.parametrize("max_exact_values", [0, 10**9])
def test_vector_search_finds_nearest_eligible_rows(monkeypatch, max_exact_values):
    monkeypatch.setattr(vector_search, "MAX_EXACT_VALUES", max_exact_values)
    monkeypatch.setattr(vector_search, "SHORTLIST_SIZE", 100)
    vectors = np.random.default_rng(0).standard_normal((2000, 16), np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    query = vectors[-1]
    expected_rows = np.argsort(-vectors[:1500] @ query)[:5].tolist()
    assert vector_search.VectorSearch(vectors).find_nearest(query, count=5, row_count=1500) == expected_rows
