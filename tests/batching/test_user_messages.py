"""Which column of a table is the user's message."""

import io

import pytest

import boolang
from boolang import OptionError
from boolang.batching.plan import BatchPlan
from boolang.batching.tables import read_table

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
    plan = BatchPlan(boolang.compile(source), {"shop": "X"}, {}, column=column)

    def message(row):
        try:
            filling = plan.read(row)
        except OptionError:
            return "error"
        return filling.messages[0]["content"] if filling.messages else filling.params.get("input")

    rows = read_table(io.BytesIO(table.encode()), "a.csv", plan.wanted, plan.required)
    assert list(map(message, rows)) == said
