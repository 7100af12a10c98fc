"""Chat logs, in each shape and each kind of file."""

import datetime
import io
import json

import pytest

import boolang
from boolang.runs.inputs import Reader, Reading
from boolang.tables import json_rows, reading
from boolang.tables.columns import Unreadable
from boolang.tables.logs import asking

SYSTEM, WITH_INPUT = r"\@system Hi", r"\@system Hi\@user \(input)"
ASKED = "Translate this.\n\nBonjour"
USER, REPLY = {"role": "user", "content": ASKED}, {"role": "assistant", "content": "Hello"}
SHAREGPT = [{"from": "human", "value": ASKED, "id": 1}, {"from": "gpt", "value": "Hello"}]
ALPACA = {"Instruction": "Translate this.", "input": "Bonjour", "output": "Hello", "text": "All"}
LOGS = {
    "openai": {"id": 7, "messages": [USER | {"id": "a", "timestamp": 1.5}, REPLY]},
    "sharegpt": {"id": 7, "conversations": SHAREGPT},
    "sharegpt in a cell": {"Conversations": json.dumps(SHAREGPT)},
    "wildchat": {"conversation": [USER, REPLY]},
    "alpaca": ALPACA,
    "alpaca with an empty input": {"instruction": ASKED, "input": "", "output": "Hello"},
    "alpaca with no input": {"instruction": ASKED, "output": "Hello"},
    "a column": {"message": ASKED, "instruction": "Urgent", "conversation": 3},
}


def reader(source=SYSTEM, **how):
    return Reader(boolang.compile(source), {}, Reading(**how))


def read(data, name):
    return list(reading.read_table(io.BytesIO(data), name, reader().wanted, reader().required))


@pytest.mark.parametrize("source", [SYSTEM, WITH_INPUT])
@pytest.mark.parametrize("shape", LOGS)
def test_the_last_user_turn_is_asked_and_can_be_replaced(source, shape):
    row, said = LOGS[shape], reader(source).read
    for cells, text in (row, ASKED), (asking(row, ASKED, "Why?"), "Why?"):
        assert said(cells).given in ({"messages": [USER | {"content": text}]}, {"input": text})


@pytest.mark.parametrize("shape", ["openai", "sharegpt"])
def test_the_final_message_is_continued_only_when_asked(toy, shape):
    program, options = boolang.compile(SYSTEM), {"greedy": True, "max_tokens": 4}
    for continues, messages in (False, [USER]), (True, [USER, REPLY]):
        (record,) = boolang.batch(
            toy, program, [LOGS[shape]], continue_final_message=continues, **options
        )
        assert record["text"] == toy.generate(program, messages=messages, **options)[0].text


def test_an_instruction_is_left_alone_where_the_columns_are_named():
    own = reader(r"\(instruction): \(input)").read(ALPACA).params
    assert own == {"instruction": "Translate this.", "input": "Bonjour"}
    for how in {"column": {"input": "input"}}, {"version": 1}:
        assert reader(WITH_INPUT, **how).read(ALPACA).question == "Bonjour"


def test_a_csv_of_instructions():
    (row,) = read(b"instruction,output\nGreet me.,Hello\n", "a.csv")
    assert reader().read(row).question == "Greet me."


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_an_array_is_read_an_item_at_a_time(indent, monkeypatch):
    for module in reading, json_rows:
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
    rows = [*LOGS.values()] * 200
    data = f"\ufeff\n{json.dumps([*rows, 'x'], indent=indent)}\n".encode()
    assert read(data, "a.json") == [*rows, Unreadable("item 1601 is not a JSON object")]


def test_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    row = {"conversations": SHAREGPT, "day": datetime.date(2024, 3, 5), "score": float("nan")}
    parquet.write_table(arrow.Table.from_pylist([row] * 300), path := tmp_path / "a.parquet")
    rows = read(path.read_bytes(), path.name)
    assert (len(rows), rows[0]["day"], rows[0]["score"]) == (300, "2024-03-05", None)
    assert reader().read(rows[-1]).messages == [USER]
    with pytest.raises(boolang.BoolangError, match="cannot be read as Parquet"):
        read(path.read_bytes()[:-9], path.name)
