"""A file of answers, read back by the csv, json, openpyxl and pyarrow libraries."""

import csv
import datetime
import decimal
import fcntl
import gc
import json
import os
import random
import sys
import zipfile
from itertools import islice
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from dllm_fast.formats import journal
from dllm_fast.formats.answers import AnswerFile
from dllm_fast.formats.records import read_query_rows
from tests.support import full_disk

pytestmark = pytest.mark.filterwarnings("error")

SUFFIXES = [".csv", ".jsonl", ".xlsx", ".parquet"]
QUERIES = 'id,input\n1,é\n2,"two\nlines"\n3,c\n'


class Stopped(Exception):
    pass


def answer(source, out, stop_after=None, **settings):
    """Each answer is the row's input in capitals. Returns the inputs that this run answered."""
    file, asked = AnswerFile(Path(out)), []
    file.survey(read_query_rows(source))
    records = read_query_rows(source)
    with file.open(["answer"], settings, records) as earlier:
        list(earlier)
        for record in islice(records, stop_after):
            asked.append(record.text("input"))
            file.write(record, {"answer": asked[-1].upper()})
        if stop_after is not None:
            raise Stopped
    return asked


def interrupted(source, out, rows, **settings):
    with pytest.raises(Stopped):
        answer(source, out, rows, **settings)


def grid(name):
    """The names, then each row."""
    if name.endswith(".csv"):
        with open(name, encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file, strict=True))
    if name.endswith(".xlsx"):
        return list(map(list, openpyxl.load_workbook(name, data_only=True).active.values))
    if name.endswith(".parquet"):
        rows = pyarrow.parquet.ParquetFile(name).read().to_pylist()
    else:
        lines = Path(name).read_text().splitlines()
        rows = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    return [list(rows[0]), *(list(row.values()) for row in rows)]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_columns_arrive_whatever_their_names(write, suffix):
    source = write("q.csv", ",note,input,Note,note,Answer\nk17,007,  ab,b,\tc ,gold\n")
    answer(source, f"a{suffix}")
    names, row = grid(f"a{suffix}")
    again = "note" if suffix in (".csv", ".xlsx") else "note.1"
    assert [name or "" for name in names] == [
        *("", "note", "input", "Note", again, "Answer", "routed_answer")
    ]
    assert row == ["k17", "007", "  ab", "b", "\tc ", "gold", "AB"]
    assert sorted(os.listdir()) == [f"a{suffix}", "q.csv"]


def test_a_text_files_line_arrives_whole_and_without_its_end(write):
    answer(write("q.txt", ',,\r\n"Hi," I said; a, b\r\n c'), "a.csv")
    assert [row[0] for row in grid("a.csv")] == ["input", ",,", '"Hi," I said; a, b', " c"]


def test_json_values_stay_as_they_were_in_strict_json(write):
    own = '"input": "a", "n": 1.50, "big": 1e999, "id": 1, "id": 2, "x": {"k": [true, null]}'
    answer(write("q.jsonl", f'{{{own}, "nan": NaN, "inf": -Infinity}}'), "a.jsonl")
    assert Path("a.jsonl").read_text() == (
        f'{{{own}, "nan": null, "inf": "-Infinity", "answer": "A"}}\n'.replace('id": 2', 'id.1": 2')
    )


@pytest.mark.parametrize(
    ("suffix", "first", "second"),
    [
        (".csv", ["1", "true", '["x"]', '{"a": 1}', "{}", ""], ["2.5", "0", "[]", '{"b": 2}', ""]),
        (".xlsx", [1, True, '["x"]', '{"a": 1}', "{}", None], [2.5, 0, "[]", '{"b": 2}', None]),
        (".parquet", [1, "true", ["x"], '{"a": 1}', "{}", None], [2.5, "0", [], '{"b": 2}', None]),
    ],
)
def test_json_rows_of_any_shape_make_one_table(write, suffix, first, second):
    rows = [
        {"input": "a", "n": 1, "mixed": True, "tags": ["x"], "object": {"a": 1}, "empty": {}},
        {"input": "b", "n": 2.5, "mixed": 0, "tags": [], "object": {"b": 2}, "late": 2**70 + 1},
    ]
    answer(write("q.json", json.dumps(rows)), f"a{suffix}")
    assert grid(f"a{suffix}") == [
        [*rows[0], "late", "answer"],
        ["a", *first, "A"],
        ["b", *second, "1180591620717411303425", "B"],
    ]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_any_text_is_written_and_none_is_a_formula(write, suffix):
    texts = ["=1+1", "#N/A", "-1e5", "a\rb\x1b\x00", "_x0041_", "\u202bא", "\ud83d"]
    row = {"input": "a"} | dict(zip("bcdefgh", texts, strict=True))
    answer(write("q.jsonl", json.dumps(row)), f"a{suffix}")
    found = grid(f"a{suffix}")[1][1:-1]
    if suffix == ".xlsx":
        found = list(map(openpyxl.utils.escape.unescape, found))
    elif suffix != ".jsonl":  # UTF-8 has no half of an emoji
        texts[-1] = r"\ud83d"
    assert found == ["'" * (suffix == ".csv") + texts[0], *texts[1:]]


def test_a_workbooks_cells_keep_their_values_and_formats(write):
    day = datetime.datetime(2024, 3, 1)
    rows = [["id", "input", "day", "share", "bad", "sum"], [42, "a", day, 0.5, "#N/A", "=1+1", "x"]]
    source = write("q.xlsx", rows, {"A2": "00000", "C2": "dd/mm/yyyy", "D2": "0%"})
    for out in ("a.xlsx", "a.csv"):
        answer(source, out)
    assert grid("a.xlsx")[1] == [*rows[1], "A"]
    cells = openpyxl.load_workbook("a.xlsx").active[2]
    assert [cell.number_format for cell in cells[:4]] == ["00000", "General", "dd/mm/yyyy", "0%"]
    assert grid("a.csv")[1] == ["42", "a", "2024-03-01", "0.5", "#N/A", "'=1+1", "x", "A"]


def test_parquet_columns_keep_their_types(write):
    columns = {
        "input": pyarrow.array(["a"] * 70).dictionary_encode(),
        "small": pyarrow.array([None, *range(69)], pyarrow.int8()),
        "share": pyarrow.array([0.1] * 70, pyarrow.float32()),
        "price": [decimal.Decimal("1.50")] * 70,
        "when": pyarrow.array([10**6] * 70, pyarrow.timestamp("us", "UTC")),
        "far": pyarrow.array([3_000_000] * 70, pyarrow.date32()),
        "image": [{"bytes": b"hi"}] * 70,
    }
    source = write("q.parquet", pyarrow.table(columns))
    for out in ("a.parquet", "a.jsonl", "a.xlsx"):
        answer(source, out)
    read = pyarrow.parquet.read_table
    assert read("a.parquet").drop_columns("answer").equals(read(source))
    plain = ["a", None, 0.1, 1.5, "1970-01-01 00:00:01+00:00", "10183-09-21"]
    assert grid("a.jsonl")[1] == [*plain, {"bytes": "aGk="}, "A"]
    assert grid("a.xlsx")[1] == [*plain, '{"bytes": "aGk="}', "A"]


def test_half_an_emoji_in_a_columns_name_is_spelled_out(write):
    answer(write("q.jsonl", r'{"input": "a", "\ud83d": 1}'), "a.parquet")
    assert grid("a.parquet") == [["input", r"\ud83d", "answer"], ["a", 1, "A"]]


def test_a_cell_that_excel_would_cut_is_refused_before_any_answer(write):
    source = write("q.csv", f"input,note\na,b\nc,{'x' * 32_768}\n")
    with pytest.raises(ValueError, match=r"q\.csv, line 3: Excel holds at most 32,767 characters"):
        AnswerFile(Path("a.xlsx")).survey(read_query_rows(source))


def test_rows_that_each_bring_a_column_are_written_once(write, monkeypatch):
    written, append = [], journal.append

    def counting(file, data):
        written.append(len(data) * (file.name == "a.csv"))
        append(file, data)

    monkeypatch.setattr(journal, "append", counting)
    answer(write("q.json", json.dumps([{"input": "a", f"k{i}": i} for i in range(40)])), "a.csv")
    assert [row[1 + i] for i, row in enumerate(grid("a.csv")[1:])] == list(map(str, range(40)))
    assert sum(written) == os.path.getsize("a.csv")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_stopped_run_is_finished_with_each_row_once(write, suffix):
    source, out = write("q.csv", QUERIES), f"a{suffix}"
    for _ in range(2):
        interrupted(source, out, 1)
    assert answer(source, out) == ["c"]
    assert grid(out)[1:] == [["1", "é", "É"], ["2", "two\nlines", "TWO\nLINES"], ["3", "c", "C"]]
    with pytest.raises(ValueError, match="exists; remove it"):
        answer(source, out)


def test_a_kill_at_any_byte_ends_in_the_same_file(write):
    source = write("q.csv", QUERIES)
    interrupted(source, "a.csv", 3)
    whole, lines = Path("a.csv").read_bytes(), Path("a.csv.resume").read_bytes()
    two_rows = whole[: whole.index(b"3,c")]
    states = [(whole[:n], lines, 0) for n in range(len(whole) + 1)]
    cut = [lines[:n] for n in range(0, len(lines), 7) if lines[n] != ord("\n")]
    states += [(b"", entries, 3 - max(0, entries.count(b"\n") - 1)) for entries in cut]
    states += [(two_rows, lines[:-n], 1) for n in (2, 20)]
    states += [(two_rows, lines[:-1], 0)]  # an answer that lacks only its newline is kept
    states += [(b"", lines[: lines.index(b"\n")], 3)]
    for content, entries, unanswered in states:
        write("a.csv", content)
        write("a.csv.resume", entries)
        assert len(answer(source, "a.csv")) == unanswered
        assert Path("a.csv").read_bytes() == whole


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize(
    ("queries", "steps", "cause"),
    [
        (QUERIES, 3, "steps"),
        (QUERIES.replace("1,", "7,"), 2, "queries"),
        (QUERIES.replace("3,c", "3,d"), 2, "queries"),
        (QUERIES + "4,d\n", 2, "queries"),
    ],
)
def test_another_command_is_refused_and_changes_nothing(write, suffix, queries, steps, cause):
    interrupted(write("q.csv", QUERIES), f"a{suffix}", 1, steps=2)
    before = {path: path.read_bytes() for path in Path().glob("a*")}
    with pytest.raises(ValueError, match=f"can't resume a{suffix}: .* differs in its {cause}"):
        answer(write("q.csv", queries), f"a{suffix}", steps=steps)
    assert {path: path.read_bytes() for path in Path().glob("a*")} == before


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("version", [1, 3])
@pytest.mark.parametrize("left", ["both files", "the journal", "the journal's first line"])
def test_another_releases_journal_is_refused_and_nothing_changes(write, suffix, version, left):
    source, out = write("q.csv", QUERIES), f"a{suffix}"
    interrupted(source, out, 2)
    lines = Path(f"{out}.resume").read_text().replace('"journal": 2', f'"journal": {version}')
    if left != "both files":
        Path(out).unlink(missing_ok=True)
    if left == "the journal's first line":
        lines = lines.splitlines(keepends=True)[0]
    write(f"{out}.resume", lines + '["torn')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    advice = f"only that release can finish it. To start over, remove it and {out}.resume"
    with pytest.raises(ValueError, match=f"can't resume {out}: .* another release .*{advice}"):
        answer(source, out)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("change", [lambda x: x.replace(b"1,", b"9,"), lambda x: x + b"mine\n"])
def test_an_edited_file_is_left_alone_and_its_answers_are_kept(write, change):
    interrupted(source := write("q.csv", QUERIES), "a.csv", 2)
    write("a.csv", edited := change(Path("a.csv").read_bytes()))
    with pytest.raises(ValueError, match="it has been edited"):
        answer(source, "a.csv")
    assert Path("a.csv").rename("mine.csv").read_bytes() == edited
    assert answer(source, "a.csv") == ["c"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("room", [50, 1000], ids=["for the journal", "for the file"])
def test_a_full_disk_gives_one_line_and_loses_no_answer(write, suffix, room):
    notes, out = [random.Random(i).randbytes(300).hex() for i in range(3)], f"a{suffix}"
    source = write("q.csv", "input,note\na,{}\nb,{}\nc,{}\n".format(*notes))
    with full_disk(room):
        advice = "finished queries are kept, and the same command resumes"
        cause = "TMPDIR sets.*" if (suffix, room) == (".xlsx", 1000) else "large"
        with pytest.raises(OSError, match=f"^can't write {out}.*{cause}; {advice}$"):
            answer(source, out)
    left = "abc" if room == 50 else "c" if suffix in (".csv", ".jsonl") else ""
    assert answer(source, out) == list(left)
    assert grid(out)[1:] == [[x, note, x.upper()] for x, note in zip("abc", notes, strict=True)]
    assert sorted(os.listdir()) == [out, "q.csv"]


@pytest.mark.parametrize("lacking", [10, 20_000])
def test_a_full_temporary_folder_never_gives_a_damaged_workbook(write, monkeypatch, lacking):
    # openpyxl leaves its writer open after a failure, and collecting that writer fails again.
    monkeypatch.setattr(sys, "unraisablehook", lambda _: None)
    source = write("q.csv", "input,note\n" + f"a,{'x' * 500}\n" * 50)
    answer(source, "whole.xlsx")
    with zipfile.ZipFile("whole.xlsx") as archive:
        room = archive.getinfo("xl/worksheets/sheet1.xml").file_size - lacking
    assert room > os.path.getsize("whole.xlsx")  # so only the unpacked sheet is too large
    message = r"^can't write a\.xlsx: .* temporary folder.* resumes$"
    with full_disk(room), pytest.raises(OSError, match=message):
        answer(source, "a.xlsx")
    gc.collect()
    assert answer(source, "a.xlsx") == []
    assert grid("a.xlsx") == grid("whole.xlsx")


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
@pytest.mark.parametrize("renamed", [False, True])
def test_a_kill_while_the_whole_file_is_written_leaves_nothing_in_the_end(
    write, monkeypatch, suffix, renamed
):
    source, out = write("q.csv", QUERIES), f"a{suffix}"
    with monkeypatch.context() as killed:  # what a kill would keep from happening
        killed.setattr(Path, "unlink", lambda *_, **__: None)
        killed.setattr(os, "getpid", lambda: 1)
        if not renamed:
            killed.setattr(Path, "replace", lambda *_: None)
        answer(source, out)
    assert len(os.listdir()) == 3
    assert answer(source, out) == []
    assert [row[-1] for row in grid(out)[1:]] == ["É", "TWO\nLINES", "C"]
    assert sorted(os.listdir()) == [out, "q.csv"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("begun", [False, True])
@pytest.mark.parametrize(("owner", "step"), [(AnswerFile, "survey"), (fcntl, "flock")])
def test_a_writer_that_another_overtakes_leaves_nothing_beside_the_file(
    write, monkeypatch, suffix, begun, owner, step
):
    source, out, real = write("q.csv", QUERIES), f"a{suffix}", getattr(owner, step)
    if begun:
        interrupted(source, out, 1)

    def overtaken(*arguments):
        monkeypatch.setattr(owner, step, real)
        answer(source, out)
        return real(*arguments)

    monkeypatch.setattr(owner, step, overtaken)
    with pytest.raises(ValueError, match="exists; remove it"):
        answer(source, out)
    assert len(grid(out)) == 4
    assert sorted(os.listdir()) == [out, "q.csv"]


def test_removing_the_file_starts_over_with_other_settings(write):
    interrupted(source := write("q.csv", QUERIES), "a.csv", 2, steps=2)
    os.remove("a.csv")
    assert len(answer(source, "a.csv", steps=3)) == 3


def test_a_file_of_the_users_is_never_written_over(write):
    source = write("q.csv", QUERIES)
    write("a.csv.resume", "mine")
    with pytest.raises(ValueError, match=r"a\.csv\.resume, which is taken"):
        answer(source, "a.csv")
    file, records = AnswerFile(Path("b.xlsx")), read_query_rows(source)
    file.survey(read_query_rows(source))

    def saved_meanwhile():
        with file.open(["answer"], {}, records):
            file.write(next(records), {})
            write("b.xlsx", "mine")

    with pytest.raises(ValueError, match=r"b\.xlsx exists"):
        saved_meanwhile()
    with pytest.raises(ValueError, match=r"b\.xlsx exists"):
        answer(source, "b.xlsx")
    assert Path("b.xlsx.resume").exists()
    assert Path("a.csv.resume").read_text() == Path("b.xlsx").read_text() == "mine"


def test_one_process_writes_at_a_time(write):
    source = write("q.csv", QUERIES)
    with (
        AnswerFile(Path("a.csv")).open(["answer"], {}, iter(())),
        pytest.raises(ValueError, match=r"another process is writing a\.csv"),
    ):
        answer(source, "a.csv")
