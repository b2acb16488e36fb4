import datetime
import gzip
import io
import json
import sys

import pytest

from dllm_fast.formats.records import read_pairs, read_queries, read_records

pytestmark = pytest.mark.filterwarnings("error")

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
    "rows.tsv": 'input\toutput\nCôte d\'Ivoire\t1.50\n"a, ""b""; c\n\nd"\t1e3\n',
    "typed.csv": 'output, input\n1.50, Côte d\'Ivoire\n1e3, "a, ""b""; c\n\nd"\n',
    "spaced.csv": 'output,input\n1.50, Côte d\'Ivoire\n1e3, "a, ""b""; c\n\nd"\n',
    "wrapped.json": (
        '{"name": "x", "tags": ["y"], "examples": [\n{"input": "Côte d\'Ivoire", "output": 1.50},\n'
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


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return name

    return write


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


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("a.csv", '\nq\n"two\nlines"\n\nlast\n', [3, 6]),
        ("a.jsonl", '\n{"q": 1}\n\n{"q": 2}\n', [2, 4]),
        ("a.json", '\n[{"q": "],{"},\n\n {\n"q": [{}]}, {"q": 3}\n]', [2, 4, 5]),
    ],
)
def test_a_record_knows_the_line_that_it_starts_on(write, name, content, lines):
    places = [record.where for record in read_records(write(name, content))]
    assert places == [f"{name}, line {line}" for line in lines]


@pytest.mark.parametrize(
    ("name", "content"), [("a.jsonl", '{"q": "ok"}\n{\n'), ("a.csv", "q\nok\n1,2\n")]
)
def test_rows_arrive_before_a_later_line_is_parsed(write, name, content):
    records = read_records(write(name, content))
    assert next(records).fields == {"q": "ok"}
    with pytest.raises(ValueError, match=name):
        next(records)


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
        ("a.json", '[\n["France", "Paris"]]', 2, "must be a JSON object, and this is a list"),
        pytest.param("a.json", "[" * 100_000, 1, "nested too deeply", id="deep"),
        ("a.jsonl", '{"input": 1, "output": null}', 1, "'output' is null"),
        ("a.jsonl", '{"input": 1, "output": NaN}', 1, "'output' is NaN"),
        ("a.jsonl", '{"input": {"a": 1}, "output": 1}', 1, "'input' is an object"),
        ("a.jsonl", '{"input": 1, "output": 2, "output": 3}', 1, "'output' appears twice"),
        ("a.csv", "input,Input,output\n1,2,3\n", 1, "'input' appears twice"),
        ("a.csv", "q,a\n1,2\n", 2, "no 'input' key; the keys here are 'q', 'a'"),
        ("a.csv", "input,output\n1,2\nKorea, South,Seoul\n", 3, "3 cell.* header of 2"),
        ("a.csv", "input,output\nFrance\n", 2, "1 cell.* header of 2"),
        ("a.csv", "input,output,\nKorea, South,Seoul\n", 2, "header doesn't name"),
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


def test_empty_cells_are_read_with_a_warning(write):
    name = write("a.csv", "input,output\nPeru,Lima\n,Paris\nJapan,\n")
    with pytest.warns(UserWarning, match="a.csv, line 3: 'input' is empty, as are 1 more"):
        assert read_pairs(name) == [("Peru", "Lima"), ("", "Paris"), ("Japan", "")]
    with pytest.warns(UserWarning, match="a.csv, line 3: 'input' is empty;"):
        assert list(read_queries(name)) == ["Peru", "", "Japan"]


@pytest.mark.parametrize("name", ["a.txt", "pipe"])
def test_plain_text_has_a_query_a_line_unless_it_names_its_columns(write, name):
    lines = ["[3, 1] sorted, is what?", '"Why', "{a}\tb"]
    assert list(read_queries(write(name, "\r\n\r\n".join(lines)))) == lines
    assert list(read_queries(write(name, "ID\tInput\n1\tPeru\n"))) == ["Peru"]
    assert list(read_queries(write(name, '{"input": "Peru"}\n'))) == ["Peru"]
    with pytest.warns(UserWarning, match="no 'input' among 'q', 'a', so this is no header"):
        assert list(read_queries(write(name, "q,a\nPeru,Lima\n"))) == ["q,a", "Peru,Lima"]
    assert list(read_queries(name, "q")) == ["Peru"]


def test_a_lone_object_with_the_keys_is_a_row_whatever_lists_it_holds(write):
    row = {"input": "a", "output": "b", "like": [{"input": "c", "output": "d"}]}
    assert read_pairs(write("a.json", json.dumps(row, indent=1))) == [("a", "b")]


def test_chat_rows_give_their_turns_and_say_what_they_leave_out(write):
    turns = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": [{"type": "text", "text": "b"}]},
    ]
    assert read_pairs(write("a.jsonl", json.dumps({"messages": turns}))) == [("a", "b")]
    row = json.dumps({"messages": [{"role": "system", "content": "Be kind."}, *turns]})
    with pytest.warns(UserWarning, match="line 1: .*system message as the instruction") as caught:
        assert read_pairs(write("a.jsonl", f"{row}\n{row}")) == [("a", "b")] * 2
    assert len(caught) == 1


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
    book.create_sheet("More").append(["input", "output"])
    book.save(path)
    with pytest.warns(UserWarning, match="2 sheets, and only the first, 'Sheet', is read"):
        assert len(read_pairs(path)) == 2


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
