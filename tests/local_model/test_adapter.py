import dspy

from dspy_hbbops import BriefAdapter


class Route(dspy.Signature):
    """Route the ticket."""

    ticket: str = dspy.InputField()
    queue: str = dspy.OutputField(desc="billing or bugs")


def test_adapter_formats_only_instruction_descriptions_and_values():
    prompt = BriefAdapter().format(Route, [{"ticket": "It crashed", "queue": "bugs"}], {"ticket": "Charged twice"})
    assert prompt.system == "Route the ticket.\nqueue: billing or bugs"
    turns = [message.parts[0].text for message in prompt.messages]
    assert turns == ["ticket: It crashed", '{\n  "queue": "bugs"\n}', "ticket: Charged twice"]
