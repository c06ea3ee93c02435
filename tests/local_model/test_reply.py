import json

import pytest
from dspy import lm15

from dspy_hbbops.local_model.reply import Reply


class WordTokenizer:
    """Tokens are the pieces of text themselves. Encoding splits before each space and quote."""

    def encode(self, text, add_special_tokens):
        return text.replace(" ", "\0 ").replace('"', '\0"').strip("\0").split("\0")

    def decode(self, tokens):
        return "".join(tokens)


def create_reply(properties):
    schema = {"type": "json_schema", "schema": {"type": "object", "properties": properties}}
    return Reply(WordTokenizer(), (), lm15.Config(response_format=schema if properties else {"type": "json_object"}))


@pytest.mark.parametrize(
    ("properties", "tokens", "expected"),
    [
        ({"a": {"type": "string"}}, ["say ", '\\"', "hi", '\\" }', '."'], {"a": 'say "hi" }.'}),
        ({"a": {"type": "string"}, "b": {"type": "number"}}, ['x"}', " 12", ".", "5", "\n"], {"a": "x", "b": 12.5}),
        ({"a": {"type": "array"}, "b": {"type": "boolean"}}, [" [1, [2]", "]", " true"], {"a": [1, [2]], "b": True}),
        ({"a": {"type": "string", "enum": ["red wine", "red", "blue sky"]}}, ["blue"], {"a": "blue sky"}),
        ({"a": {"type": "string", "enum": ["red wine", "red"]}}, ["red", '"'], {"a": "red"}),
        (None, ['"a": {"b": 1}', "}"], {"a": {"b": 1}}),
    ],
)
def test_reply_completes_with_last_json_value(properties, tokens, expected):
    reply = create_reply(properties)
    for token in tokens:
        assert not reply.is_complete
        reply.add_token(token)
    assert reply.is_complete
    assert json.loads(reply.text) == expected


def test_reply_allows_only_enum_tokens():
    reply = create_reply({"a": {"type": "string", "enum": ["red wine", "red", "blue sky"]}})
    assert reply.get_allowed_tokens() == ["blue", "red"]
    reply.add_token("red")
    assert reply.get_allowed_tokens() == [" wine", '"']


def test_reply_truncates_at_stop_text():
    reply = Reply(WordTokenizer(), (), lm15.Config(stop=("EN",)))
    for token in ("one ", "E", "ND"):
        reply.add_token(token)
    assert reply.is_complete
    assert reply.text == "one "
