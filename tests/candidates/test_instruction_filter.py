from typing import Literal

import dspy
import pytest

from dspy_hbbops.teleprompt.candidates.generation import clean_instruction
from dspy_hbbops.teleprompt.candidates.instruction_filter import DiscardReason, InstructionFilter

POLICY = (
    "Agents may never promise a delivery date or disclose the address of any warehouse to a customer on any channel"
)
LONG_LABEL = "balance not updated after cheque or cash deposit at a branch"
STORY = (
    "Last Tuesday my neighbor signed for the parcel and then drove off to visit her sister in another town for a month"
)
ROWS = [
    ("I was charged twice for my blue kettle.", "billing"),
    (STORY, "shipping"),
    ("refund", "billing"),
    ("invoice", "billing"),
    ("courier", "shipping"),
    ("order 11", "billing"),
    ("order 12", "shipping"),
    ("order 13", "billing"),
    ("我的包裹已经三个星期没有送到了", "shipping"),
    ("My deposit is missing", LONG_LABEL),
    ("No deposit is shown", LONG_LABEL),
]


class Route(dspy.Signature):
    """Route the message."""

    policy: str = dspy.InputField()
    message: str = dspy.InputField()
    team: Literal["billing", "shipping", "legal"] = dspy.OutputField()


def review(reply, required_text=""):
    examples = [
        dspy.Example(policy=POLICY, message=text, team=team).with_inputs("policy", "message") for text, team in ROWS
    ]
    instruction_filter = InstructionFilter(Route, examples, max_tokens=60, required_text=required_text)
    return instruction_filter.review(reply, shown_indices=range(len(ROWS)), known=[Route.instructions])


@pytest.mark.parametrize(
    ("reply", "expected_reason"),
    [
        ("", DiscardReason.FAILED),
        ("{proposed_instruction}", DiscardReason.FAILED),
        ("route  the MESSAGE", DiscardReason.REPEATED),
        ("Think hard. " * 30, DiscardReason.TOO_LONG),
        ("Billing.", DiscardReason.BARE_VALUE),
        ("legal", DiscardReason.BARE_VALUE),
        ("Team: shipping", DiscardReason.BARE_VALUE),
        ("message: order 12", DiscardReason.BARE_VALUE),
        ("Send 'i was charged twice for my blue kettle' to billing.", DiscardReason.COPIED),
        (f"Use shipping if {STORY[13:-12]}.", DiscardReason.COPIED),
        ("order 11: billing, order 12: shipping, order 13: billing", DiscardReason.COPIED),
        ("把“我的包裹已经三个星期没有送到了”归为 shipping。", DiscardReason.COPIED),
    ],
)
def test_filter_discards(reply, expected_reason):
    assert review(reply) is expected_reason


@pytest.mark.parametrize(
    "reply",
    [
        "Answer billing, shipping or legal.",
        "A refund or an invoice is billing. Anything about a courier is shipping.",
        "Someone who was charged twice goes to billing.",
        f"For missing deposits, answer: {LONG_LABEL}.",
        f"Remember: {POLICY}.",
        "按照消息的主题选择团队。",
    ],
)
def test_filter_keeps_general_rules(reply):
    assert review(reply) == reply


def test_filter_sees_bare_label_beside_required_text():
    assert review("billing\nBe polite.", required_text="Be polite.") is DiscardReason.BARE_VALUE


def test_filter_counts_appended_required_text():
    assert review("Think hard. " * 15, required_text="Be polite. " * 10) is DiscardReason.TOO_LONG


@pytest.mark.parametrize("text", ["Important: answer in one word.", 'Reply "yes" or "no"', '"Yes" means "agreed"'])
def test_clean_instruction_keeps_real_text(text):
    assert clean_instruction(text) == text


@pytest.mark.parametrize("text", ['"Be brief."', "**Proposed instruction:** Be brief.", "```text\nBe brief.\n```"])
def test_clean_instruction_removes_wrapper(text):
    assert clean_instruction(text) == "Be brief."
