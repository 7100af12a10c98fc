"""Which column of a table is the user's message."""

import io

import pytest

import boolang
from boolang import OptionError
from boolang.runs.inputs import Reader, Reading
from boolang.tables.reading import read_table

pytestmark = pytest.mark.filterwarnings("ignore::boolang.BoolangWarning")

SYSTEM, WITH_INPUT = r"\@system Hi", r"\@system Hi\@user \(input)"


@pytest.mark.parametrize(
    ("source", "column", "table", "said"),
    [
        (WITH_INPUT, {}, "input,a,b\nA,x,y\nB,question,text", ["A", "B"]),
        (SYSTEM, {}, "message,a,b\nA,x,y\nB,question,text", ["A", "B"]),
        (WITH_INPUT, {}, "input,text\nA,old\n,old", ["A", "error"]),
        (WITH_INPUT, {"message": "Body"}, "input,Body\nweb,A", ["A"]),
        (SYSTEM, {"text": "Body"}, "message,Body\nweb,A", ["A"]),
        (r"\@system \(shop)\@user \(input)", {}, "message,shop\nA,x\nB,", ["A", "B"]),
        (r"\@system \(shop)", {}, "message,shop\nA,x\nB,", [None, None]),
        (SYSTEM, {}, "Customer says\nHello, you\nB", ["Hello, you", "B"]),
    ],
)
def test_the_message_of_each_row(source, column, table, said):
    reader = Reader(boolang.compile(source), {"shop": "X"}, Reading(column))

    def message(row):
        try:
            inputs = reader.read(row)
        except OptionError:
            return "error"
        return inputs.messages[0]["content"] if inputs.messages else inputs.params.get("input")

    rows = read_table(io.BytesIO(table.encode()), "a.csv", reader.wanted, reader.required)
    assert list(map(message, rows)) == said
