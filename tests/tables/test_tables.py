import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from boolang import BoolangError, BoolangWarning, LimitError
from boolang.tables import reading as tables
from boolang.tables.columns import Unreadable, find_column

CLEAN = 'animal,code\nsnake,007\n"owl, old","two\nlines"\n'
ROWS = [("snake", "007"), ("owl, old", "two\nlines")]


def read(data, name="rows.csv", wanted=("animal", "code"), required=None):
    stream = io.BytesIO(data.encode() if isinstance(data, str) else data)
    return list(tables.read_table(stream, name, wanted, wanted if required is None else required))


def pairs(rows):
    return [(row[find_column("animal", row)], row[find_column("code", row)]) for row in rows]


SAVED_AS = {
    "clean": CLEAN,
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip("\n"),
    "semicolons": 'animal;code\nsnake;007\nowl, old;"two\nlines"\n',
    "tabs": 'animal\tcode\nsnake\t007\nowl, old\t"two\nlines"\n',
    "sep line": 'sep=;\nanimal;code\nsnake;007\nowl, old;"two\nlines"\n',
    "header case and spaces": CLEAN.replace("animal,code", " ANIMAL , Code "),
    "wrapped header": CLEAN.replace("animal,code", '"Animal\n",code'),
    "all quoted": '"animal","code"\n"snake","007"\n"owl, old","two\nlines"\n',
    "padded": 'animal, code\nsnake, 007\n"owl, old", "two\nlines"\n',
    "empty rows": '\n,\nanimal,code\n\nsnake,007\n  \n,\n"owl, old","two\nlines"\n,\n\n',
    "title": "Animals; spring, 2024\n\n" + CLEAN,
    "export details": "Animal,all\nExported,today\n" + CLEAN,
    "empty columns": ',animal,code,\n,snake,007,\n,"owl, old","two\nlines",\n',
    "other order": 'code,note,animal\n007,,snake\n"two\nlines",x,"owl, old"\n',
}


@pytest.mark.parametrize("form", SAVED_AS)
@pytest.mark.parametrize("name", ["rows.csv", "ROWS.TSV", "<stdin>"])
def test_files_as_spreadsheets_save_them(form, name):
    assert pairs(read(SAVED_AS[form], name)) == ROWS


def test_values_stay_as_typed():
    values = ["007", "1,5", "1.50", " mud ", "NA", "null", "TRUE", "=1+1", "1e3", "a\u2028b", "\0"]
    rows = read("animal;code\n" + "".join(f"x;{value}\n" for value in values))
    assert [row["code"] for row in rows] == values


CELL = st.text(st.sampled_from('ab1 ,;\t|"\n\\é'), min_size=1, max_size=8).filter(str.strip)


@pytest.mark.filterwarnings("ignore:a pair of quotes")
@given(st.lists(st.tuples(CELL, CELL), max_size=5), st.sampled_from(",;\t|"))
def test_whatever_the_csv_module_writes_comes_back(rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("animal", "code"), *rows])
    assert pairs(read(text.getvalue())) == rows


def test_one_column_is_never_split():
    text = 'Animal\n1,5\na;b\n"quoted, too"\n"Stop," she said\nanimal\n'
    values = [row["Animal"] for row in read(text, wanted=["animal"])]
    assert values == ["1,5", "a;b", "quoted, too", '"Stop," she said', "animal"]


@pytest.mark.parametrize("title", ["Animal", "Animal,"])
def test_a_title_that_is_a_columns_name(title):
    assert pairs(read(f"{title}\n\n{CLEAN}", wanted=["animal"])) == ROWS


def test_a_value_that_is_a_columns_name():
    rows = read(",word\n0,word\n1,other\n", wanted=["word"])
    assert rows == [{"column 1": "0", "word": "word"}, {"column 1": "1", "word": "other"}]


def test_tsv_without_quoting():
    assert pairs(read('animal\tcode\n"Hiss," it said\t5" long\n')) == [
        ('"Hiss," it said', '5" long')
    ]


@pytest.mark.parametrize(
    "rows",
    [
        [('"open', "1"), ("owl", "2"), ("eel", "3")],
        [("owl", '"open'), ('"and again', "2"), ('"Hiss," it said', "3"), ("eel", '"')],
        [('5" long', '"open')] * 3000,
    ],
)
def test_an_unclosed_quote_in_a_tsv_is_text(rows):
    assert pairs(read("animal\tcode\n" + "".join(f"{a}\t{b}\n" for a, b in rows))) == rows


def test_quoted_cells_and_line_numbers_outlast_an_unclosed_quote():
    *rows, last = read('animal\tcode\n"open\t1\nowl\t"two\nlines"\na\tb\tc\n')
    assert pairs(rows) == [('"open', "1"), ("owl", "two\nlines")]
    assert last.reason.startswith("line 5 has 3 cells")
    assert read('animal\n"open\nowl\n', wanted=["animal"]) == [
        {"animal": '"open'},
        {"animal": "owl"},
    ]


def test_two_stray_quotes_that_pair_up_get_a_warning():
    with pytest.warns(BoolangWarning, match="lines 2 to 4 of rows.csv one row"):
        read('animal\tcode\n"open\t1\nowl\t2\n5"\t3\n')


def test_empty_and_absent_cells_are_none():
    assert pairs(read("animal,code\nsnake,\nowl\n")) == [("snake", None), ("owl", None)]


def test_other_columns_may_share_a_name():
    (row,) = read("animal,code,note,note\na,b,c,d\n")
    assert row == {"animal": "a", "code": "b", "note": "c", "column 4": "d"}


def test_a_broken_line_spoils_only_its_own_row():
    first, second, third = read('title\nanimal,code\nsnake,1,5\n"a" b,c\nowl,2\n')
    assert first.reason.startswith("line 3 has 3 cells and the header has 2")
    assert second.reason.startswith("line 4 has a stray quote")
    assert third == {"animal": "owl", "code": "2"}


@pytest.mark.parametrize(
    "data, name, message",
    [
        ("", "rows.csv", "is empty"),
        (",,\n", "rows.csv", "no column animal or code"),
        ("animals,code\na,b\n", "rows.csv", "(?s)no column animal: .*did you mean animals"),
        ("snake,007\n", "rows.csv", 'line 1 has "snake" and "007"'),
        ("Animal,ANIMAL,code\na,b,c\n", "rows.csv", "could each be animal"),
        ("animal,animal,code\na,b,c\n", "rows.csv", "could each be animal"),
        ('animal,code\na,b\n"open,1\nc,d\n', "rows.csv", "opens on line 3"),
        ('animal,code\n"open,1\nc,d\n"e",f\n', "rows.csv", "opens on line 2"),
        ("animal,code\ncafé,1\n".encode("cp1252"), "rows.csv", r"not UTF-8 text \(see line 2"),
        (CLEAN.encode("utf-16"), "rows.csv", "not UTF-8"),
        (f"```csv\n{CLEAN}```\n", "rows.csv", "code fence"),
        ('[{"animal": "a"},\n {"animal": }]', "rows.json", "item 2 of rows.json is not valid"),
        ('[{"animal": "a"},\n', "rows.json", "the array is not closed"),
        ('[{"animal": "a"}]\n[{"animal": "b"}]', "rows.jsonl", "goes on after its array"),
    ],
)
def test_refusals_name_the_cause(data, name, message):
    with pytest.raises(BoolangError, match=message):
        read(data, name)


def test_a_column_with_a_default_may_be_absent_but_not_all_of_them():
    assert read("animal\nsnake\n", required=["animal"]) == [{"animal": "snake"}]
    with pytest.raises(BoolangError, match="no column animal or code"):
        read("other\nsnake\n", required=[])


def test_a_long_cell_is_read_and_an_endless_line_is_refused():
    assert len(read(f"animal,code\na,{'x' * 200_000}\n")[0]["code"]) == 200_000
    with pytest.raises(LimitError, match="line 2"):
        read("animal,code\n" + "x" * (tables.MAX_ROW_CHARACTERS + 1))


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.NDJSON", "<stdin>"])
def test_jsonl(name):
    text = '\ufeff{"animal": "a", "code": 1.50}\r\n\r\n{"animal": NaN, "code": 1e999}\n[1]\n{"an'
    first, second, third, fourth = read(text, name)
    assert (str(first["code"]), json.dumps(first["code"])) == ("1.50", "1.5")
    assert second == {"animal": None, "code": "1e999"}
    assert third == Unreadable("line 4 is not a JSON object")
    assert fourth.reason.startswith("line 5 is not valid JSON")


def test_rows_are_read_as_they_are_asked_for():
    stream = io.BytesIO(b"animal,code\n" + b"snake,007\n" * 100_000)
    rows = tables.read_table(stream, "rows.csv", ["animal"], ["animal"])
    assert next(rows) == {"animal": "snake", "code": "007"}
    assert stream.tell() < 100_000
