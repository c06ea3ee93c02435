import datetime
import json
import re
from pathlib import Path

import dspy
import pyarrow
import pyarrow.parquet
import pytest

from dspy_hbbops import InputError
from dspy_hbbops.cli import data_file
from dspy_hbbops.cli.data_file import read_data_file
from dspy_hbbops.cli.options import MetricName
from dspy_hbbops.cli.signature_task import METRICS, create_signature_task, split_test_set

ROWS = [
    {"text": "007", "category": "NA"},
    {"text": 'Say "hé", then; stop', "category": "None"},
    {"text": "two\nlines", "category": "1.50"},
]
CSV_TEXT = 'text,category\n007,NA\n"Say ""hé"", then; stop",None\n"two\nlines",1.50\n'


def read_rows(content, name="data.csv", signature="text -> category", encoding=None):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read_data_file(Path(name), dspy.Signature(signature), encoding)


def replace_delimiter(delimiter):
    return re.sub(r",(?! )", delimiter, CSV_TEXT)


CSV_VARIANTS = {
    "commas": CSV_TEXT,
    "semicolons": replace_delimiter(";"),
    "tabs": replace_delimiter("\t"),
    "spaces after commas": replace_delimiter(", "),
    "byte order mark": CSV_TEXT.encode("utf-8-sig"),
    "UTF-16": CSV_TEXT.encode("utf-16"),
    "CRLF": CSV_TEXT.replace("\n", "\r\n"),
    "empty rows": "\n" + CSV_TEXT.replace("NA\n", "NA\n\n , \n") + ",\n\n",
    "upper case header": CSV_TEXT.replace("text,category", " TEXT ,Category"),
    "title": 'Exported "today\n\n' + CSV_TEXT,
    "repeated header": CSV_TEXT.replace("NA\n", "NA\ntext,category\n"),
    "other columns": 'id,category,text,\n1,NA,007,\n2,None,"Say ""hé"", then; stop",\n3,1.50,"two\nlines",\n',
}


@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_reader_gives_same_rows_for_csv_variant(name):
    assert read_rows(CSV_VARIANTS[name]) == ROWS


def test_reader_gives_same_rows_for_json_lines():
    lines = [json.dumps({"Text": row["text"], "category": row["category"], "id": 1}) for row in ROWS]
    assert read_rows("\n\n".join(lines).encode("utf-8-sig"), "data.jsonl") == ROWS


def test_reader_gives_same_rows_for_parquet():
    table = pyarrow.Table.from_pylist([*ROWS, {"text": None, "category": None}]).rename_columns(["TEXT", "category"])
    pyarrow.parquet.write_table(table, "data.parquet")
    assert read_data_file(Path("data.parquet"), dspy.Signature("text -> category")) == ROWS


def test_reader_converts_parquet_values_to_plain_values():
    row = {"day": datetime.date(2024, 2, 1), "tags": ["a"], "category": 3}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), "data.parquet")
    rows = read_data_file(Path("data.parquet"), dspy.Signature("day, tags: list[str] -> category"))
    assert rows == [{"day": "2024-02-01", "tags": ["a"], "category": "3"}]


def test_reader_parses_typed_fields():
    signature = "user_text, context -> count: int, is_spam: bool, tags: list[str]"
    rows = read_rows('User Text,context,count,is-spam,tags\nhi,,007,TRUE,"[""a""]"', signature=signature)
    assert rows == [{"user_text": "hi", "context": "", "count": 7, "is_spam": True, "tags": ["a"]}]


def test_reader_uses_named_encoding():
    assert read_rows(CSV_TEXT.encode("cp1252"), encoding="cp1252") == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("data.csv", 'text,category\n"a\nb",x\nhello, world,y', "line 4 has 3 values and the header has 2"),
        ("data.csv", "text,category\na,x\nTotal", "line 3 has 1 values"),
        ("data.csv", "text,category\na,x\nb,", "line 3 has no value for 'category'"),
        ("data.csv", "text,category\n,x", "line 2 has no value for 'text'"),
        ("data.csv", 'text,category\n"a,x\nb,y', "line 2 is not valid CSV"),
        ("data.csv", "text,Text,category\na,b,x", "2 columns for the field 'text'"),
        ("data.csv", "text;label\na;x", r"no column for the field 'category'.*\['text', 'label'\]"),
        ("data.csv", CSV_TEXT.encode("cp1252"), "line 3 is not UTF-8.*--encoding"),
        ("data.csv", "", "no header"),
        ("data.csv", "text,category\n", "no rows of data"),
        ("data.jsonl", '{"text": "a", "category": "x"}\n{"text": "b"', "line 2 is not JSON"),
        ("data.jsonl", '[{"text": "a", "category": "x"}]', "one object on each line"),
        ("data.parquet", CSV_TEXT, "not a valid Parquet file"),
        ("data.xlsx", CSV_TEXT, "must end in one of"),
    ],
)
def test_reader_names_cause_of_ambiguity(name, content, message):
    with pytest.raises(InputError, match=message):
        read_rows(content, name)


@pytest.mark.parametrize(
    ("text", "type_name"), [("1,5", "float"), ("nan", "float"), ("15.000", "int"), ("1.200", "int")]
)
def test_reader_names_value_that_does_not_fit_type(text, type_name):
    with pytest.raises(InputError, match=f"line 2 has '{text}' for 'price'"):
        read_rows(f"text;price\na;{text}", signature=f"text -> price: {type_name}")


def test_reader_accepts_integer_that_pandas_wrote_as_float():
    assert read_rows("text,count\na,15.0", signature="text -> count: int") == [{"text": "a", "count": 15}]


@pytest.mark.parametrize(
    ("label", "warning_count"), [("Billing", 1), ("billing.", 1), ("\uff42illing", 1), ("other", 0)]
)
def test_task_warns_about_two_spellings_of_a_label(caplog, label, warning_count):
    rows = [f"{index},billing" for index in range(9)]
    Path("data.csv").write_text("\n".join(["text,category", *rows, f"9,{label}"]), encoding="utf-8")
    create_signature_task("text -> category", Path("data.csv"))
    assert caplog.text.count(f"labels 'billing' and {label!r}") == warning_count


@pytest.mark.parametrize(("limit", "message"), [("MAX_ITEMS", "more than 2 rows"), ("MAX_FILE_BYTES", "at most 2")])
def test_reader_refuses_file_past_limit(monkeypatch, limit, message):
    monkeypatch.setattr(data_file, limit, 2)
    with pytest.raises(InputError, match=message):
        read_rows(CSV_TEXT)


def test_split_holds_out_same_inputs_in_any_row_order():
    examples = [dspy.Example(text=str(index % 50), category="x").with_inputs("text") for index in range(100)]
    trainset, testset = split_test_set(examples, test_size=None)
    assert len(testset) == 10
    assert len(trainset) == 80
    assert not {example.text for example in trainset} & {example.text for example in testset}
    assert split_test_set(examples[::-1], test_size=None)[1] == testset


@pytest.mark.parametrize(
    ("name", "expected"),
    [(MetricName.EXACT, [1, 0, 0]), (MetricName.IGNORE_CASE, [1, 1, 0]), (MetricName.F1, [1, 1, 0.8])],
)
def test_metric_scores_output_fields(name, expected):
    example = dspy.Example(text="?", category="Lost card").with_inputs("text")
    answers = ["Lost card\n", "lost  CARD", "Lost debit card"]
    assert [METRICS[name](example, dspy.Prediction(category=answer)) for answer in answers] == pytest.approx(expected)
