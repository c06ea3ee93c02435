"""A scripted task that only a demo on the input's own topic solves, so retrieved demos beat any four fixed ones."""

import re

import dspy
import numpy as np

from tests.support.compiling import create_reply_function
from tests.support.scripted import create_scripted_lm, format_xml_reply

TOPIC_COUNT = 16


def create_topic_examples(count, start=0):
    return [
        dspy.Example(
            text=f"topic {number % TOPIC_COUNT} item {number}", answer=f"label{number % TOPIC_COUNT}"
        ).with_inputs("text")
        for number in range(start, start + count)
    ]


def create_topic_program():
    return dspy.Predict("text -> answer")


def encode_topics(texts):
    """Texts on one topic are near each other, and nearer the closer their item numbers are."""
    vectors = np.zeros((len(texts), TOPIC_COUNT + 2))
    for vector, text in zip(vectors, texts, strict=True):
        if match := re.search(r"topic\s+(\d+)\s+item\s+(\d+)", text, re.IGNORECASE):
            angle = int(match[2]) / 500
            vector[[int(match[1]), -2, -1]] = 2, np.cos(angle), np.sin(angle)
    return vectors


def answer_from_demos(system, turns):
    topic = re.search(r"topic (\d+) ", turns[-1])[1]
    has_demo = any(f"topic {topic} " in turn for turn in turns[:-1])
    answer = f"label{topic}" if has_demo else "unknown"
    reasoning = {name: "Hm." for name in ("reasoning", "plan") if f"<{name}>" in system}
    return format_xml_reply(**reasoning, answer=answer)


def create_topic_lm(answer=answer_from_demos, **settings):
    return create_scripted_lm(create_reply_function(answer), **settings)


def list_item_numbers(turns):
    """Return the item number of each demo in a request, then that of the input."""
    return [int(number) for number in re.findall(r"item (\d+)", "".join(turns))]


def get_requested_items(program, text):
    lm = create_topic_lm()
    with dspy.context(lm=lm):
        program(text=text)
    return list_item_numbers(lm.engine.requests[-1][1])
