import datetime
import gzip
import io
import json
import os
import sys
import zipfile

import pytest

from dllm_fast.formats import binary, records, text
from dllm_fast.formats.records import input_of, read_pairs, read_query_rows, read_records

pytestmark = pytest.mark.filterwarnings("error")

SHEET = "xl/worksheets/sheet1.xml"
PAIRS = [("Côte d'Ivoire", "1.50"), ('a, "b"; c\n\nd', "1e3")]
FILES = {
    "rows.jsonl": (
        '{"input": "Côte d\'Ivoire", "output": 1.50}\n'
        '{"input": "a, \\"b\\"; c\\n\\nd", "output": 1e3}\n'
    ),
    "rows.json": (
        '[\n {"input": "Côte d\'Ivoire",\n  "output": 1.50},\n'
        ' {"input": "a, \\"b\\"; c\\n\\nd", "output": 1e3}\n]'
    ),
    "rows.csv": 'input,output\nCôte d\'Ivoire,1.50\n"a, ""b""; c\n\nd",1e3\n',
    "semicolons.csv": 'input;output\nCôte d\'Ivoire;1.50\n;\n"a, ""b""; c\n\nd";1e3\n',
    "tabs.csv": 'input\toutput\nCôte d\'Ivoire\t1.50\n"a, ""b""; c\n\nd"\t1e3\n',
    "commas.tsv": 'input,output\nCôte d\'Ivoire,1.50\n"a, ""b""; c\n\nd",1e3\n',
    "rows.tsv": 'input\toutput\nCôte d\'Ivoire\t1.50\n"a, ""b""; c\n\nd"\t1e3\n',
    "typed.csv": 'output, input\n1.50, Côte d\'Ivoire\n1e3, "a, ""b""; c\n\nd"\n',
    "spaced.csv": 'output,input\n1.50, Côte d\'Ivoire\n1e3, "a, ""b""; c\n\nd"\n',
    "wrapped.json": (
        '{"examples": [\n{"input": "Côte d\'Ivoire", "output": 1.50},\n'
        '{"input": "a, \\"b\\"; c\\n\\nd", "output": 1e3}]}'
    ),
    "indented.jsonl": (
        '{\n "input": "Côte d\'Ivoire",\n "output": 1.50\n}\n'
        '{\n "input": "a, \\"b\\"; c\\n\\nd",\n "output": 1e3\n}\n'
    ),
    "unnamed.csv": ',input,output,\n0,Côte d\'Ivoire,1.50,\n1,"a, ""b""; c\n\nd",1e3,\n',
}
RESAVED = {
    "as is": lambda text: text,
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n \n" + text.replace("\n", "\n\n", 1) + "\n\n",
    "split accents": lambda text: text.replace("ô", "o\u0302"),
    "key case": lambda text: text.replace("input", "INPUT ").replace("output", "Output"),
}


def read_queries(path, key="input"):
    return (input_of(record, key) for record in read_query_rows(path, key))


@pytest.mark.parametrize("change", RESAVED)
@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_pairs(write, name, change):
    assert read_pairs(write(name, RESAVED[change](FILES[name]))) == PAIRS


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.csv"])
def test_a_file_without_a_suffix_is_read_by_its_content(write, name):
    assert read_pairs(write("stdin", FILES[name])) == PAIRS


def test_json_lines_may_be_named_json(write):
    assert read_pairs(write("rows.json", FILES["rows.jsonl"])) == PAIRS


def test_numbers_and_booleans_keep_their_spelling(write):
    assert read_pairs(write("a.csv", "q,a\n007, NA\n"), "Q", "A") == [("007", "NA")]
    huge = "9" * 5000  # past the digits that int() accepts
    assert read_pairs(write("a.jsonl", f'{{"input": {huge}, "output": true}}')) == [(huge, "true")]


@pytest.mark.parametrize("frame", ["[%s]", '{"rows": [%s]}'])
def test_what_strict_json_lacks_does_no_harm_in_an_unused_column(write, frame):
    row = r'{"input": 1e3, "output": -0, "a": NaN, "b": -Infinity, "c": "\ud83d", "d": 1, "d": 2}'
    assert read_pairs(write("a.json", frame % row)) == [("1e3", "-0")]


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.csv", '\nq\n"two\nlines"\n\nlast\n', [3, 6]),
        ("a.jsonl", '\n{"q": 1}\n\n{"q": 2}\n', [2, 4]),
        ("a.json", '\n{\n"q": "}{"}\n\n {\n"q": [{}]} {"q": 3}\n', [2, 5, 6]),
    ],
)
def test_a_record_knows_the_line_that_it_starts_on(write, name, content, lines):
    places = [record.where for record in read_records(write(name, content), ["q"])]
    assert places == [f"{name}, line {line}" for line in lines]


@pytest.mark.parametrize(
    ("item", "cause"),
    [
        ('["France", "Paris"]', "a row must be a JSON object, and this is a list"),
        ('{"input": 1}', "no 'output' key"),
        pytest.param('{"a":' * 300 + "1" + "}" * 300, "the JSON is nested too deeply", id="deep"),
    ],
)
def test_a_bad_item_of_an_array_is_named_by_its_number(write, item, cause):
    name = write("a.json", f'\n[\n{{"input": 1, "output": 2}},\n{item}]')
    with pytest.raises(ValueError, match=f"^a.json, item 2 of the array at line 2: {cause}"):
        read_pairs(name)


def test_a_first_line_that_only_ends_like_an_object_makes_no_json_lines(write):
    name = write("a.json", '{"rows": [{"input": 1, "output": 2}\n,{"input": 3, "output": 4}]}')
    assert read_pairs(name) == [("1", "2"), ("3", "4")]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl", '{"q": "ok"}\n{\n'), ("a.json", '{"q": "ok"}\n{\n'), ("a.csv", "q\nok\n1,2\n")],
)
def test_rows_arrive_before_a_later_line_is_parsed(write, name, content):
    rows = read_records(write(name, content), ["q"])
    assert next(rows).fields == {"q": "ok"}
    with pytest.raises(ValueError, match=name):
        next(rows)


@pytest.mark.parametrize(
    ("name", "content", "line", "cause"),
    [
        ("a.jsonl", "", 1, "no rows"),
        ("a.json", "[]", 1, "no rows"),
        ("a.csv", "input,output\n", 1, "no rows"),
        ("a.jsonl", '{"input": 1, "output": 2}\n{"input": \n', 2, "not valid JSON"),
        ("a.json", '\n[\n{"input": 1, "output": 2},\n]', 4, "not valid JSON"),
        ("a.json", '{\n"rows": []\n}', 1, "no 'input' key; the keys here are 'rows'"),
        ("a.json", '{"train": [{}], "test": [{}]}', 1, "any of the lists 'train', 'test'"),
        ("a.jsonl", '{"input": 1, "output": 2\n{"input": 1, "output": 2}', 1, "not valid JSON"),
        ("a.jsonl", '{"input": 1, "output": 2}\n"a"', 2, "must be a JSON object, and this is text"),
        pytest.param("a.json", "[" * 100_000, 1, "nested too deeply", id="deep"),
        ("a.jsonl", '{"input": 1, "output": null}', 1, "'output' is null"),
        ("a.jsonl", '{"input": 1, "output": NaN}', 1, "'output' is NaN"),
        ("a.jsonl", '{"input": {"a": 1}, "output": 1}', 1, "'input' is an object"),
        ("a.jsonl", '{"input": 1, "output": 2, "output": 3}', 1, "'output' appears twice"),
        ("a.csv", "input,Input,output\n1,2,3\n", 1, "'input' appears twice"),
        ("a.csv", "q,a\n1,2\n", 1, "no 'input' key; the keys here are 'q', 'a'"),
        (
            "a.csv",
            "Capitals\nq,a\n1,2\n",
            1,
            "no 'input' key.* no later row is the header.*--input-key",
        ),
        ("a.csv", "```csv\ninput,output\n1,2\n```\n", 4, "'```' has 1 cell"),
        ("a.csv", "input,output\n1,2\nKorea, South,Seoul\n", 3, "3 cell.* header of 2"),
        ("a.csv", "input,output\nFrance\n", 2, "1 cell.* header of 2"),
        ("a.json", '{"rows": [{"input": 1}\n{"input": 2}]\n}', 2, "not valid JSON"),
        ("a.jsonl", '{"q": 1, "like": [{"input": 1, "output": 2}]}', 1, "no 'input' key"),
        pytest.param("a.jsonl", '{"a":' * 300 + "1" + "}" * 300, 1, "too deeply", id="walk"),
        ("a.csv", 'input,output\n1,2\n3,"4\n5,6\n', 3, "quote is never closed"),
        ("a.csv", 'input,output\n"Hi," I said,2\n', 2, "text follows a closing quote"),
        ("a.csv", "input,output\n1,2\noutput,input\n3,4\n", 3, "second header.*another order"),
        ("a.tsv", 'input\toutput\n"a" b\t2\n3\t4\t5\n', 3, "3 cell.* header of 2"),
        ("a.tsv", 'input\toutput\n"a\nb"\t2\n3\t4\t5\n', 4, "3 cell.* header of 2"),
        ("a.tsv", 'input\toutput\n"I\t1\nnever\t2\ndid"\t3\n', 2, "3 rows if it is text, and 1"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "a"}]}', 1, "one assistant turn"),
        ("a.jsonl", '{"messages": [{"role": "user"}, {"role": "user"}]}', 1, "there are 2"),
        ("a.csv", "input,output\n1,2\n".encode("utf-16"), 1, "not UTF-8"),
        pytest.param(
            "a.csv", b"input,output\n" + b"1,2\n" * 5000 + b"\xe9,2\n", 5002, "not UTF-8", id="late"
        ),
    ],
)
def test_a_bad_file_gets_one_line_with_its_place_and_cause(write, name, content, line, cause):
    with pytest.raises(ValueError, match=f"^{name}, line {line}: .*{cause}") as caught:
        read_pairs(write(name, content))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", FILES)
def test_gzip_and_standard_input_give_the_same_pairs(write, monkeypatch, name):
    assert read_pairs(write(f"{name}.GZ", gzip.compress(FILES[name].encode()))) == PAIRS
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FILES[name].encode())))
    assert read_pairs("-") == PAIRS
    with pytest.raises(ValueError, match="only one file can be '-'"):
        read_pairs("-")


@pytest.mark.parametrize("name", ["a.tsv", "tabs.csv"])
def test_quotes_in_a_tsv_are_text_where_they_quote_no_cell(write, name):
    rows = [('"To be or not" is by whom?', "Shakespeare"), ('"I never', "no"), ('"Yes"', "yes")]
    content = "input\toutput\n" + "".join(f"{x}\t{y}\n" for x, y in rows)
    assert read_pairs(write(name, content)) == rows


def test_joined_files_lose_their_second_header_aloud(write):
    content = "\ufeffinput,output\nFrance,Paris\n\ufeffInput,Output\nJapan,Tokyo\n"
    with pytest.warns(UserWarning, match="a.csv, line 3: skipped, since it repeats the header"):
        assert read_pairs(write("a.csv", content)) == [("France", "Paris"), ("Japan", "Tokyo")]
    assert read_pairs(write("a.jsonl", ("\ufeff" + FILES["rows.jsonl"]) * 2)) == PAIRS * 2
    assert read_pairs(write("a.json", FILES["rows.json"] * 2)) == PAIRS * 2


def test_a_word_that_repeats_a_lone_header_fails_its_own_row(write):
    first, second, third = read_records(write("a.csv", "input\na\nInput\nb\n"), ["input"])
    assert (first.text("input"), third.text("input")) == ("a", "b")
    with pytest.raises(ValueError, match="line 3: 'input' repeats the header"):
        second.text("input")


def test_an_empty_cell_is_refused(write):
    name = write("a.csv", "input,output\nJapan,\n,Paris\n")
    with pytest.raises(ValueError, match="line 2: 'output' is empty"):
        read_pairs(name)
    with pytest.raises(ValueError, match="line 3: 'input' is empty"):
        list(read_queries(name))


@pytest.mark.parametrize("name", ["a.txt", "pipe"])
def test_plain_text_has_a_query_a_line_unless_it_names_its_columns(write, name):
    lines = ["[3, 1] sorted, is what?", '"Why', "{a}\tb"]
    assert list(read_queries(write(name, "\r\n\r\n".join(lines)))) == lines
    assert list(read_queries(write(name, "ID\tInput\n1\tPeru\n"))) == ["Peru"]
    assert list(read_queries(write(name, '{"input": "Peru"}\n'))) == ["Peru"]
    with pytest.raises(ValueError, match=r"a header or a query; .* --input-key one of 'q', 'a'"):
        list(read_queries(write(name, "q,a\nPeru,Lima\n")))
    assert list(read_queries(name, "q")) == ["Peru"]


def test_a_lone_object_with_the_keys_is_a_row_whatever_lists_it_holds(write):
    row = {"input": "a", "output": "b", "like": [{"input": "c", "output": "d"}]}
    assert read_pairs(write("a.json", json.dumps(row, indent=1))) == [("a", "b")]


def test_chat_rows_give_their_turns_and_their_system_message(write):
    turns = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": [{"type": "text", "text": "b"}]},
    ]
    assert read_pairs(write("a.jsonl", json.dumps({"messages": turns}))) == [("a", "b")]
    rows = [
        {"messages": [{"role": "system", "content": "Be kind."}, *turns]},
        {"messages": [{"role": "developer", "content": [{"text": "Be kind."}]}, *turns]},
        {"system": "Be kind.", "messages": turns},
        {"system": "Linux", "input": "a", "output": "b"},  # no chat, so only a column
    ]
    name = write("a.json", json.dumps(rows))
    assert read_pairs(name) == [("a", "b")] * 4
    assert [record.system for record in read_records(name)] == [*["Be kind."] * 3, ""]
    for extra, cause in (
        ({"role": "tool"}, "'tool' turn"),
        ({"role": "system", "content": [1]}, "no text"),
    ):
        with pytest.raises(ValueError, match=f"line 1: 'input' .*{cause}"):
            read_pairs(write("a.jsonl", json.dumps({"messages": [extra, *turns]})))


def test_a_dot_reaches_inside_unless_a_key_has_it(write):
    name = write("a.jsonl", '{"Data": {"Q": "a", "b": "no"}, "data.b": "b", "all": ["c", "d"]}')
    assert read_pairs(name, "data.q", "all.1") == [("a", "d")]
    assert read_pairs(name, "data.b", "all.0") == [("b", "c")]
    with pytest.raises(ValueError, match=r"no 'all\.2' key"):
        read_pairs(name, "data.q", "all.2")


def test_long_cells_and_clashes_among_unused_columns_are_no_error(write):
    long = "x" * 200_000
    assert read_pairs(write("a.csv", f"input,ID,id,output\n{long},1,2,b\n")) == [(long, "b")]
    assert read_pairs(write("a.jsonl", '{"input":"a","output":"b","ID":1,"id":2}')) == [("a", "b")]


@pytest.mark.parametrize(
    "header", ["x" * 200_000, ",".join(f"column {n}" for n in range(5000))], ids=["long", "wide"]
)
def test_an_error_is_short_whatever_the_file_holds(write, header):
    with pytest.raises(ValueError, match="no 'input' key") as caught:
        read_pairs(write("a.csv", f"{header}\n{header.replace('n', 'm').replace('x', 'y')}\n"))
    assert len(str(caught.value)) < 200


def test_parquet_is_read_as_json_would_be(tmp_path):
    import pyarrow
    import pyarrow.parquet

    columns = {
        "Input": ["Côte", "b"],
        "output": [7, 2**60 + 1],
        "share": pyarrow.array([0.1, float("nan")], pyarrow.float32()),
        "inner": [{"all": [1, 2]}, {"all": [3]}],
        "image": [b"\xff", b"\xfe"],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), path := tmp_path / "a.parquet")
    assert read_pairs(path) == [("Côte", "7"), ("b", "1152921504606846977")]
    assert list(read_queries(path, "inner.all.0")) == ["1", "3"]
    shares = read_queries(path, "share")
    assert next(shares) == "0.1"
    with pytest.raises(ValueError, match=r"a\.parquet, row 2: 'share' is NaN"):
        next(shares)
    with pytest.raises(ValueError, match="'image' is binary data"):
        read_pairs(path, "image")


def test_a_workbook_is_read_as_excel_shows_it_or_refused(tmp_path):
    import openpyxl

    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    for row in (
        [],
        [None, "Input", "output", "day", "sum"],
        [None, "Côte", 42, datetime.date(2024, 1, 2), "#N/A"],
        [],
        [None, "007", 0.1 + 0.2],
    ):
        book.active.append(row)
    book.save(path)
    assert read_pairs(path) == [("Côte", "42"), ("007", "0.3")]
    with pytest.raises(ValueError, match="row 3: 'day' is a number or date in the format"):
        read_pairs(path, "day")
    with pytest.raises(ValueError, match="row 3: 'sum' is the error '#N/A'"):
        read_pairs(path, "sum")


def test_every_sheet_with_the_wanted_columns_is_read(write):
    import openpyxl

    def with_sheet(*rows, state="visible"):
        book = openpyxl.load_workbook(write("a.xlsx", [["input", "output"], ["a", "b"]]))
        sheet = book.create_sheet("May")
        sheet.sheet_state = state
        for row in rows:
            sheet.append(row)
        book.save("a.xlsx")
        return "a.xlsx"

    name = with_sheet(["In May"], ["Output", "id", "input"], ["d", 7, "c"])
    assert read_pairs(name) == [("a", "b"), ("c", "d")]
    assert [*read_records(name)][1].where == "a.xlsx, sheet 'May', row 3"
    for rows in [["c", "d"]], [["id", "question", "output"], [7, "c", "d"]]:
        with pytest.raises(ValueError, match="the sheet 'May' may hold more rows"):
            read_pairs(with_sheet(*rows))
        assert read_pairs(with_sheet(*rows, state="hidden")) == [("a", "b")]


@pytest.mark.parametrize(
    ("name", "content", "form"),
    [
        ("a.parquet", b"PAR1 cut short", "Parquet"),
        ("a.xlsx", b"input,output\n", "xlsx"),
        ("a.csv.gz", b"input,output\n", "gzip"),
        ("a.csv.gz", gzip.compress(b"input,output\n1,2\n", mtime=0)[:-9], "gzip"),
    ],
)
def test_a_damaged_binary_file_is_named_with_its_format(write, name, content, form):
    with pytest.raises(ValueError, match=f"^{name} can't be read as {form} .*$"):
        read_pairs(write(name, content))


@pytest.mark.parametrize(("name", "module"), [("a.parquet", "pyarrow"), ("a.xlsx", "openpyxl")])
def test_a_missing_library_names_its_extra(write, monkeypatch, name, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match="the 'files' extra"):
        read_pairs(write(name, b""))


@pytest.mark.parametrize(
    "top",
    [
        "Capitals, by country; 2024\n\n",
        '"Best" capitals\nExported today\n',
        "Capitals{0}\n{0}\n",
        "sep={0}\n",
        "\ufeffsep={0}\r\nCapitals\r\n",
    ],
)
@pytest.mark.parametrize(("name", "sign"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_the_header_is_the_row_with_the_wanted_columns(write, top, name, sign):
    table = '"id\n(ours)",input,output\n1,Peru,Lima\n2,input,x\n'.replace(",", sign)
    assert read_pairs(write(name, top.format(sign) + table)) == [("Peru", "Lima"), ("input", "x")]


def test_excel_may_name_any_delimiter(write):
    assert list(read_queries(write("a.csv", "sep=|\nid|input\n1|a,b\n"))) == ["a,b"]


def test_a_workbooks_header_may_be_under_a_title_or_on_a_later_sheet(write):
    import openpyxl

    name = write("a.xlsx", [["Capitals"], [], ["input", "output"], ["Peru", "Lima"]])
    assert read_pairs(name) == [("Peru", "Lima")]
    book = openpyxl.load_workbook(name)
    book.create_sheet("About", 0).append(["Made for a test"])
    book.save(name)
    assert read_pairs(name) == [("Peru", "Lima")]


def test_a_cell_that_spells_a_key_makes_no_header_in_silence(write):
    name = write("a.csv", "word,kind\ncat,noun\ninput,noun\ndog,noun\n")
    with pytest.raises(ValueError, match=r"line 3: .* the header, but 2 row\(s\) above it"):
        list(read_queries(name))
    with pytest.raises(ValueError, match="row 2: this could be the header as well as"):
        list(read_queries(write("a.xlsx", [["Input"], ["id", "input"], [1, "a"]])))


@pytest.mark.parametrize("more", ["", ","])
def test_text_under_a_headers_trailing_comma_fails_its_own_row(write, more):
    content = f"id,input,{more}\n1,Korea, South{more}\n2,Peru,{more}\n"
    cut, whole = read_records(write("a.csv", content), ["input"])
    with pytest.raises(ValueError, match="line 2: 'input' may be cut"):
        cut.text("input")
    assert whole.text("input") == "Peru"


def test_commas_make_no_table_of_a_text_file(write):
    lines = [";", "hello, world", 'a,"b']
    for first in range(2):
        assert list(read_queries(write("a.txt", "\n".join(lines[first:])))) == lines[first:]
    lines = ["Input, output, and errors", *lines]
    with pytest.raises(ValueError, match=r"a header or a query; name the file \.csv"):
        list(read_queries(write("a.txt", "\n".join(lines))))


@pytest.mark.parametrize(
    "table",
    ['id,input\n1,"a, b"\n', "Input;id\na, b;1\n", 'input\n"a, b"\n', "input\na, b\n"],
)
def test_a_table_may_be_named_txt(write, table):
    assert list(read_queries(write("a.txt", table))) == ["a, b"]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "pipe"])
def test_a_lone_query_is_never_taken_for_its_examples(write, name):
    row = {"question": "a", "examples": [{"input": "b", "output": "c"}]}
    with pytest.raises(ValueError, match="no 'input' key; the keys here are 'question', 'exam"):
        list(read_queries(write(name, json.dumps(row))))


def test_an_object_around_the_rows_says_what_else_it_holds(write):
    name = write("a.json", '{"name": "x", "tags": ["y"], "rows": [{"input": 1, "output": 2}]}')
    with pytest.warns(UserWarning, match="among 'name', 'tags', so the rows are the items of"):
        assert read_pairs(name) == [("1", "2")]


def edited(name, part, old, new):
    """A workbook as another program would have saved it."""
    with zipfile.ZipFile(name) as archive:
        parts = {each: archive.read(each) for each in archive.namelist()}
    assert old in parts[part]
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
        for each, content in (parts | {part: parts[part].replace(old, new)}).items():
            archive.writestr(each, content)
    return name


def test_a_formula_is_its_stored_value_or_an_error_in_its_own_row(write):
    def middle():
        before, row, after = read_records(name, ["input"])
        assert (before.text("input"), after.text("input")) == ("a", "c")
        return row.text("input")

    name = write("a.xlsx", [["input"], ["a"], ["=) thanks"], ["c"]])
    unusable = r"row 3: 'input' is the formula '=\) thanks', with no value"
    with pytest.raises(ValueError, match=unusable):
        middle()
    edited(name, SHEET, b"</f><v></v>", b"</f><v>0</v>")  # XlsxWriter's placeholder
    with pytest.raises(ValueError, match=unusable):
        middle()
    edited(name, "xl/workbook.xml", b' fullCalcOnLoad="1"', b"")  # computed, by Excel
    assert middle() == "0"


def test_each_kind_of_formula_gives_its_own_rows_value(write):
    name = write("a.xlsx", [["id", "input"], [1, "=1"], [], [2, "b"], [3, "=3"], [4, "=4"]])
    edited(name, SHEET, b"><f>1</f><v></v>", b' t="str"><f t="array" ref="B2">1</f><v>a</v>')
    edited(name, SHEET, b"><f>3</f><v></v>", b' t="str"><f>""</f><v></v>')
    edited(name, SHEET, b"<f>4</f>", b'<f t="array" ref="B6">4</f>')
    *computed, last = read_records(name, ["input"])
    assert [row.text("input") for row in computed] == ["a", "b", ""]
    with pytest.raises(ValueError, match="row 6: 'input' is the formula '=4', with no value"):
        last.text("input")


def test_a_sheet_that_declares_too_small_a_size_is_read_whole(write):
    name = write("a.xlsx", [["input", "output"], ["a", "b"], ["c", "=1"]])
    edited(name, SHEET, b'<dimension ref="A1:B3"', b'<dimension ref="A1"')
    edited(name, SHEET, b"<v></v>", b"<v>1</v>")
    assert read_pairs(name) == [("a", "b"), ("c", "1")]


def test_a_workbooks_leading_zeros_are_read(write):
    assert list(read_queries(write("a.xlsx", [["input"], [42]], {"A2": "00000"}))) == ["00042"]


def test_an_empty_styled_cell_adds_no_column(write, monkeypatch):
    looked_at, cell = [], binary._cell
    monkeypatch.setattr(binary, "_cell", lambda c: looked_at.append(c.coordinate) or cell(c))
    name = write("a.xlsx", [["input"], ["a"]], {"XFD2": "@", "A1048576": "@"})
    assert [row.cells for row in read_records(name, ["input"])] == [[("input", "a")]]
    assert looked_at == ["A1", "A2"]


def test_a_class_number_is_read_as_its_name(write):
    import pyarrow

    features = {"output": {"names": ["cold", "warm"], "_type": "ClassLabel"}, "tags": [{}]}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pyarrow.table({"input": ["tea", "ice", "x"], "output": [1, 0, -1]}, metadata=metadata)
    assert read_pairs(write("a.parquet", table[:2])) == [("tea", "warm"), ("ice", "cold")]
    with pytest.raises(ValueError, match="row 3: 'output' is null"):
        read_pairs(write("a.parquet", table))


@pytest.mark.parametrize(
    ("header", "lines", "wanted"),
    [
        ("id\tinput\n", ["1\ta\n", '2\t"b ""c"""\n', '3\t"d" e\n'], ["a", 'b "c"', '"d" e']),
        ("sep=;\nid;input\n", ["1;a\n", '2;"b\nc"\n'], ["a", "b\nc"]),
        ("", ['{"input": "a"}\n', '{"input": "b"}\n'], ["a", "b"]),
        ("", ["a\n", "b\n"], ["a", "b"]),
    ],
)
def test_a_pipes_row_is_read_before_the_next_is_written(monkeypatch, header, lines, wanted):
    source, sink = os.pipe()
    os.set_blocking(source, False)  # so a read too many ends the file, where it would hang
    with open(source) as stdin, open(sink, "wb", buffering=0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        queries = read_queries("-")
        pipe.write(header.encode())
        for line, query in zip(lines, wanted, strict=True):
            pipe.write(line.encode())
            assert next(queries) == query


@pytest.fixture
def small_limit(monkeypatch):
    for module in (records, text, binary):
        monkeypatch.setattr(module, "ROW_LIMIT", 1000)
    monkeypatch.setattr(binary, "_CHUNK", 100)


@pytest.mark.usefixtures("small_limit")
@pytest.mark.parametrize(
    ("name", "opening", "filler", "line"),
    [
        ("a.txt", "", "a", 1),
        ("a.csv", "input\nok\n", "a", 3),
        ("a.csv", 'input\nok\n"', "a\n", 3),
        ("a.tsv", 'id\tinput\n1\t"', "a", 2),
        ("a.jsonl", '{"input": 1}\n{"input": "', "a", 2),
        ("a.jsonl", '{"input": "', "a", 1),
        ("a.json", '{"input": 1}\n{"input": "', "a", 2),
    ],
)
def test_a_row_past_the_limit_is_refused_before_its_end(write, name, opening, filler, line):
    cut_short = gzip.compress((opening + filler * 100_000).encode())[:-8]  # its end is an error
    with pytest.raises(ValueError, match=f"^{name}.gz, line {line}: a row may have at most"):
        list(read_queries(write(f"{name}.gz", cut_short)))


@pytest.mark.usefixtures("small_limit")
@pytest.mark.parametrize(
    ("opening", "filler"),
    [
        ("[", '{"input": 1},\n'),
        ('[{"input": 1},\n{"input": [', "1,\n"),
        ('{"rows": [{"input": 1},\n{"input": "', "a"),
        ('{"input": "a", "examples": [', '{"input": "b"},\n'),
        ('{"id": 1, "messages": [', '{"role": "user"},'),
        ("{", '"a": 1,\n'),
    ],
)
def test_json_that_is_read_whole_is_refused_at_its_limit(write, monkeypatch, opening, filler):
    monkeypatch.setattr(text, "JSON_LIMIT", 2**20)
    content = opening + filler * (2**21 // len(filler))
    cut_short = gzip.compress(content.encode())[:-8]  # its end is an error
    with pytest.raises(ValueError, match=r"^a.json.gz is over 1 MiB, .* JSON Lines \(.jsonl"):
        list(read_queries(write("a.json.gz", cut_short)))


def test_an_array_that_is_too_large_on_the_disk_is_refused_unread(write):
    name = write("a.json", b"[\n" + b'{"input": 1},\n' * 10_000 + b"\xff")  # not UTF-8 further on
    os.truncate(name, 2**27 + 1)
    with pytest.raises(ValueError, match=r"^a\.json is over 128 MiB"):
        list(read_queries(name))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "pipe"])
def test_json_lines_have_no_limit_on_the_file(write, monkeypatch, name):
    monkeypatch.setattr(text, "JSON_LIMIT", 100)
    assert list(read_queries(write(name, '{"input": "a"}\n' * 100))) == ["a"] * 100


@pytest.mark.usefixtures("small_limit")
@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("wrapped", [False, True])
def test_a_json_array_may_be_longer_than_a_row(write, indent, wrapped):
    rows = [{"input": "a" * (n * 37 % 900 + 1), "n": [n, True, "é"]} for n in range(100)]
    name = write("a.json", json.dumps({"rows": rows} if wrapped else rows, indent=indent))
    assert list(read_queries(name)) == [row["input"] for row in rows]


@pytest.mark.usefixtures("small_limit")
def test_a_binary_files_row_has_the_same_limit(write):
    import pyarrow

    for name, content, place in [
        ("a.parquet", pyarrow.table({"input": ["a" * 5000]}), "row 1"),
        ("a.parquet", pyarrow.table({"input": ["a"] * 99 + ["b" * 1500]}), "row 100"),
        ("a.xlsx", [["input"], ["a" * 5000]], SHEET),
    ]:
        with pytest.raises(ValueError, match=f"^{name}, {place}: a row may have at most"):
            list(read_queries(write(name, content)))
