import datetime as dt
import io

import pytest

from boolang import BoolangError, BoolangWarning
from boolang.tables.export import export_table
from boolang.tables.number_formats import shown
from boolang.tables.reading import read_table

NOON = dt.datetime(2024, 3, 5, 13, 4, 9)


@pytest.mark.parametrize(
    ("value", "code", "text"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (123456789012, "General", "123456789012"),
        (True, "0", "TRUE"),
        (2.675, "0.00", "2.68"),
        (0.5, "#.##", ".5"),
        (-0.001, "0.0", "0.0"),
        (7, "00000", "00007"),
        (0.256, "0.0%", "25.6%"),
        (-1234.5, "#,##0.00 [$€-407]", "-1,234.50 €"),
        (-1234, '"$"#,##0_);[Red]\\("$"#,##0\\)', "($1,234)"),
        (0, '_(* #,##0_);_(* (#,##0);_(* "-"_)', "-"),
        (1234567, '0.0,,"M"', "1.2M"),
        (5551234567, "(000) 000-0000", "(555) 123-4567"),
        (12345, "0.00E+00", "1.23E+04"),
        (0.009999, "0.0E+00", "1.0E-02"),
        (NOON, "dd.mm.yyyy hh:mm:ss", "05.03.2024 13:04:09"),
        (NOON, "[$-409]dddd, mmm d, yy;@", "Tuesday, Mar 5, 24"),
        (5, '"ID-"@_)', "ID-5"),
        (dt.timedelta(hours=-1.5), "[h]:mm", "-1:30"),
        (NOON, "h:mm A/P", "1:04 P"),
        (NOON, "mm-dd-yy", "2024-03-05"),
        (NOON.time(), "h:mm AM/PM", "1:04 PM"),
        (dt.timedelta(hours=30, minutes=5), "[h]:mm", "30:05"),
    ],
)
def test_a_value_reads_as_it_is_shown(value, code, text):
    assert shown(value, code) == text


@pytest.fixture
def openpyxl():
    return pytest.importorskip("openpyxl")


def rows_of(book, sheet=None):
    book.save(stream := io.BytesIO())
    stream.seek(0)
    return list(read_table(stream, "a.XLSX", ["text"], ["text"], sheet=sheet))


def test_a_sheet_with_a_title_and_gaps(openpyxl):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("May tickets")
    for row in ["Tickets"], [], [None, "Text ", "Id"], [None, "a\r\nb", 7, "x"], [], [None, 0.5]:
        sheet.append(row)
    sheet["C4"].number_format, sheet["B6"].number_format = "000", "# ?/?"
    with pytest.warns(BoolangWarning, match="read as plain numbers"):
        assert rows_of(book, "may Tickets") == [
            {"Text": "a\nb", "Id": "007", "column 4": "x"},
            {"Text": "0.5", "Id": None},
        ]
        assert rows_of(book) == rows_of(book, "May tickets")
    with pytest.raises(BoolangError, match="has no column text"):
        rows_of(book, "Sheet")
    with pytest.raises(BoolangError, match='it has "Sheet" and "May tickets"'):
        rows_of(book, "June")


@pytest.mark.parametrize(("name", "cause"), [("a.xlsx", "cannot be read"), ("a.ods", "save it as")])
def test_what_is_no_workbook(openpyxl, name, cause):
    with pytest.raises(BoolangError, match=cause):
        read_table(io.BytesIO(b"text\na"), name, ["text"], [])


def test_exported_text_stays_text(openpyxl, tmp_path):
    texts, path = ["=1+1", "007", "#N/A", "\x1b[0m", "_x0041_", " a\nb "], tmp_path / "out.xlsx"
    export_table(lambda: (({"id": 1.5}, {"text": text}) for text in texts), path)
    assert {cell.data_type for cell in openpyxl.load_workbook(path).active["B"]} == {"s"}
    with path.open("rb") as stream:
        rows = list(read_table(stream, path.name, ["text"], []))
    assert rows == [{"id": "1.5", "text": text} for text in texts]
