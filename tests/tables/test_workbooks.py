import datetime as dt
import io
import json
import tracemalloc
from zipfile import ZipFile

import pytest

from boolang import BoolangError, BoolangWarning, OptionError
from boolang.cli.common import ModelChoice
from boolang.common.errors import WriteError
from boolang.tables.cells import number_cell
from boolang.tables.columns import cell
from boolang.tables.export import export_table
from boolang.tables.reading import read_table

from ..paths import GOLDEN


@pytest.mark.parametrize(
    ("digits", "formats", "text"),
    [
        ("0.30000000000000004", [0, "General", "0%", 44, '0.0 "days"', "[Red]0.0E+00"], "0.3"),
        ("1E-5", [0], "0.00001"),
        ("9007199254740993", [0, 14], "9007199254740993"),
        ("7", ["000"], "007"),
        ("45356", [14, 27, 30, 31, 55, 57, 58, "dd.mm.yy", "[$-411]ggge"], "2024-03-05"),
        ("45356.54454861111", [22], "2024-03-05 13:04:09"),
        ("1", [14], "1900-01-01"),
        ("7.5578703703703702E-4", [47], "00:01:05.300"),
        ("-1.2534722222222223", [46, "[h]:mm"], "-30:05:00"),
    ],
)
def test_a_cell_reads_as_its_value(digits, formats, text):
    assert {number_cell(digits, each) for each in formats} == {text}


@pytest.fixture
def openpyxl():
    pytest.importorskip("xlsxwriter")
    return pytest.importorskip("openpyxl")


def book_of(openpyxl, *rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def saved(book, *changes):
    """With each pair's first text replaced by its second, as other programs write it."""
    book.save(first := io.BytesIO())
    with ZipFile(first) as parts, ZipFile(stream := io.BytesIO(), "w") as changed:
        texts = {name: parts.read(name).decode() for name in parts.namelist()}
        for old, new in changes:
            assert any(old in text for text in texts.values()), old
            texts = {name: text.replace(old, new) for name, text in texts.items()}
        for name, text in texts.items():
            changed.writestr(name, text)
    return stream


def rows_of(stream, sheet=None):
    return list(read_table(stream, "a.XLSX", ["text"], ["text"], sheet=sheet))


def test_a_sheet_with_a_title_and_gaps(openpyxl):
    book = book_of(openpyxl, ["Notes"])
    sheet = book.create_sheet("May tickets")
    for row in ["Tickets"], [], [None, "Text ", "Id"], [None, "a\r\nb", 7, "x"], [], [None, True]:
        sheet.append(row)
    sheet["XFD4"].number_format = "0%"
    rows = [{"Text": "a\nb", "Id": "7", "column 4": "x"}, {"Text": "TRUE", "Id": None}]
    assert rows_of(saved(book), "may Tickets") == rows_of(saved(book)) == rows
    with pytest.raises(BoolangError, match="has no column text"):
        rows_of(saved(book), "Sheet")
    with pytest.raises(BoolangError, match='it has "Sheet" and "May tickets"'):
        rows_of(saved(book), "June")


STRICT = "http://purl.oclc.org/ooxml"
USUAL = "http://schemas.openxmlformats.org"
WRITTEN_AS = {
    "strict": [
        (f"{USUAL}/spreadsheetml/2006", f"{STRICT}/spreadsheetml"),
        (f"{USUAL}/officeDocument/2006", f"{STRICT}/officeDocument"),
        ('t="n"><v>45356', 't="d"><v>2024-03-05'),
    ],
    "an empty fill": [("<fills ", "<fills><fill/></fills><fills ")],
    "an empty style": [('r="A2"', 'r="A2" s=""')],
    "no places": [(' r="', ' x="')],
    "from 1904": [("<workbookPr/>", '<workbookPr date1904="1"/>'), ("45356", "43894")],
    "rich text": [("<t>ab</t>", "<r><t>a</t></r><r><t>b</t></r><rPh><t>c</t></rPh>")],
}


@pytest.mark.parametrize("form", WRITTEN_AS)
def test_workbooks_as_other_programs_write_them(openpyxl, form):
    book = book_of(openpyxl, ["text", "day"], ["ab", dt.date(2024, 3, 5)])
    assert rows_of(saved(book, *WRITTEN_AS[form])) == [{"text": "ab", "day": "2024-03-05"}]


def test_cells_merged_down_a_column_fill_its_rows_but_a_header_does_not(openpyxl):
    book = book_of(openpyxl, ["team", "text"], [], ["red", "a"], [None, "b"], [], [None, "c"])
    for cells in "A1:A2", "B1:B2", "A3:A5":
        book.active.merge_cells(cells)
    assert [row["team"] for row in rows_of(saved(book))] == ["red", "red", None]


@pytest.mark.parametrize("stored", ["", "0"])
def test_a_formula_with_no_value_fails_the_row_that_needs_it(openpyxl, stored):
    book = book_of(openpyxl, ["text", "sum"], ["=B3"], ["a", "=1+1"], ["=2+2"])
    changes = ("B3</f>", f"B3</f><v>{stored}</v><!--"), ("2+2</f>", "2+2</f><v>4</v><!--")
    stream = saved(book, *changes, ("<!--<v></v>", ""))
    with pytest.warns(BoolangWarning, match="cell A2 of a.XLSX has a formula with no saved value"):
        first, *others = rows_of(stream)
    with pytest.raises(OptionError, match="cell A2"):
        cell(first, "text")
    assert [cell(row, "text") for row in others] == ["a", "4"]


def test_memory_does_not_follow_the_rows(openpyxl):
    peaks = []
    for count in 1_000, 8_000:
        rows = "<row><c><v>1</v></c></row>" * count
        stream = saved(book_of(openpyxl, ["text"]), ("</sheetData>", f"{rows}</sheetData>"))
        table = read_table(stream, "a.xlsx", ["text"], [])
        next(table)
        tracemalloc.start()
        assert sum(1 for _ in table) == count - 1
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 400_000


@pytest.mark.parametrize(("name", "cause"), [("a.xlsx", "cannot be read"), ("a.ods", "save it as")])
def test_what_is_no_workbook(name, cause):
    with pytest.raises(BoolangError, match=cause):
        read_table(io.BytesIO(b"text\na"), name, ["text"], [])


def test_exported_text_stays_text(openpyxl, tmp_path):
    texts = ["=1+1", "007", "#N/A", "\x1b[0m", "_x0041_", " a\nb ", "<r>&</r>", "http://a.b"]
    path = tmp_path / "out.xlsx"
    export_table(lambda: (({"id": 2**53 + 1}, {"text": text}) for text in texts), path)
    assert {cell.data_type for cell in openpyxl.load_workbook(path).active["B"]} == {"s"}
    rows = rows_of(io.BytesIO(path.read_bytes()))
    assert rows == [{"id": "9007199254740993", "text": text} for text in texts]


@pytest.fixture
def batch(cli, toy, monkeypatch):
    monkeypatch.setattr(ModelChoice, "load", lambda choice: toy)
    return lambda *more: cli("batch", "-e", r"\(text) is", "--max-tokens", 2, *more)


def test_a_column_that_is_passed_through_keeps_its_values(openpyxl, batch, tmp_path):
    values = ("a", 0.256, dt.datetime(2024, 3, 5, 13, 4), False, -7)
    book = book_of(openpyxl, ["text", "share", "when", "done", "count"], values)
    book.active["B2"].number_format = "0%"
    book.save(tmp_path / "in.xlsx")
    batch(tmp_path / "in.xlsx", "--export", tmp_path / "out.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "out.xlsx").active
    assert tuple(each.value for each in sheet[2][:5]) == values
    assert (sheet["B2"].number_format, sheet["E2"].number_format) == ("0%", "General")
    assert sheet.column_dimensions["C"].width > len("2024-03-05 13:04:00")


def test_a_job_of_version_1_is_exported_but_not_carried_on(batch, tmp_path):
    golden, out = (GOLDEN / "batch-xlsx-v1.jsonl").read_bytes(), tmp_path / "out.jsonl"
    flags = [GOLDEN / "batch.xlsx", "-o", out, "--export", tmp_path / "out.csv"]
    out.write_bytes(golden)
    assert batch(*flags).exit_code == 0
    assert '"26%"' in (tmp_path / "out.csv").read_text(encoding="utf-8")
    out.write_bytes(begun := golden.splitlines(keepends=True)[0])
    result = batch(*flags)
    assert (result.exit_code, out.read_bytes()) == (2, begun)
    assert "finish it with the release that began it" in result.stderr
    assert json.loads(batch(GOLDEN / "batch.xlsx").stdout.splitlines()[0])["input"]["text"] != "26%"


def test_a_full_disk_leaves_the_old_export(openpyxl, tmp_path):
    resource = pytest.importorskip("resource")
    limits, path = resource.getrlimit(resource.RLIMIT_FSIZE), tmp_path / "out.xlsx"
    rows, failures = [({}, {"text": f"row {n}"}) for n in range(200)], 0
    for room in range(0, 20_000, 700):
        path.write_bytes(b"old")
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            export_table(lambda: rows, path)
        except WriteError:
            failures += 1
            assert path.read_bytes() == b"old"
        else:
            assert len(rows_of(io.BytesIO(path.read_bytes()))) == len(rows)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert list(tmp_path.iterdir()) == [path]
    assert 0 < failures < 29
