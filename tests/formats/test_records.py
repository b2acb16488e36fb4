import pytest

from dllm_fast.formats.records import read_pairs, read_records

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
    "unnamed.csv": ',input,output,\n0,Côte d\'Ivoire,1.50,\n1,"a, ""b""; c\n\nd",1e3,\n',
}
RESAVED = {
    "as is": lambda text: text,
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "blank rows": lambda text: "\n \n" + text.replace("\n", "\n\n", 1) + "\n\n",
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
        ("a.json", '{\n"rows": []\n}', 1, "one array of objects"),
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
        ("a.tsv", 'input\toutput\n"Hi," I said\t2\n', 2, "not valid CSV"),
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
