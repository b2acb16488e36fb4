import csv
import json
import sys
from types import SimpleNamespace

import pytest

from dllm_fast.evaluation.selection import select
from dllm_fast.tasks import TASKS

CUSTOM = TASKS["custom"]
ROWS = [{"input": f"q{n}", "output": n} for n in range(50)]


@pytest.fixture
def write(tmp_path):
    def write(name, rows):
        with (tmp_path / name).open("w", newline="") as file:
            if name.endswith(".csv"):
                csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
            else:
                file.writelines(json.dumps(row) + "\n" for row in rows)
        return tmp_path / name

    return write


@pytest.fixture
def data(write):
    return write("data.jsonl", ROWS)


@pytest.fixture
def hub(monkeypatch):
    """Stand in for `datasets` with five rows a split, and list what was asked for."""
    calls = []

    def load_dataset(path, name=None, *, split):
        calls.append((path, name, split))
        texts = [f"{split} {name} {n}" for n in range(5)]
        if path == "openai/gsm8k":
            return [{"question": text, "answer": "#### 1"} for text in texts]
        if path.endswith("mbpp"):
            return [{"text": text, "code": "x = 1", "test_list": ["assert x"]} for text in texts]
        solution = "\\fbox{1}" if split == "train" else "\\boxed{1}"
        return [{"problem": text, "solution": solution, "level": 1} for text in texts]

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    return calls


def ids(selection):
    return [query.id for query in selection.queries]


def test_examples_from_the_data_are_never_scored(data):
    selection = select(CUSTOM, data=data)
    scored = [(query.input, query.gold) for query in selection.queries]
    assert len(selection.examples) == 4
    assert sorted(scored + selection.examples) == sorted((f"q{n}", str(n)) for n in range(50))
    assert [query.input for query in selection.queries] == [f"q{n}" for n in ids(selection)]


def test_a_repeated_input_is_one_example_and_no_query(write):
    selection = select(CUSTOM, data=write("thrice.jsonl", ROWS[:5] * 3))
    shown = {text for text, _ in selection.examples}
    assert len(shown) == 4
    assert [query.input in shown for query in selection.queries] == [False] * 3


def test_a_pool_takes_from_the_queries_only_the_examples_that_it_shares(data, write):
    pool = write("pool.csv", [ROWS[7], {"input": "other", "output": "x"}])
    selection = select(CUSTOM, data=data, pool=pool, shots=2)
    assert sorted(selection.examples) == [("other", "x"), ("q7", "7")]
    assert ids(selection) == [n for n in range(50) if n != 7]


def test_draws_never_change(data):
    # Stored runs resume on these. The order is that of sha256("examples/0/<row>"), and so on.
    selection = select(CUSTOM, data=data, limit=5)
    assert [text for text, _ in selection.examples] == ["q26", "q44", "q0", "q2"]
    assert ids(selection) == [5, 12, 20, 36, 48]


@pytest.mark.parametrize(("name", "digest"), [("sudoku", "b7d11a68"), ("countdown", "0a10abff")])
def test_generated_data_never_changes(name, digest):
    identity = select(TASKS[name]).identity
    assert (identity["source"], identity["digest"][:8]) == (f"{name}-generator", digest)


def test_each_seed_moves_its_own_draw(data):
    base = select(CUSTOM, data=data, limit=10, seed=1)
    assert base == select(CUSTOM, data=data, limit=10, seed=1, example_seed=1)
    other_queries = select(CUSTOM, data=data, limit=10, seed=2, example_seed=1)
    assert other_queries.examples == base.examples
    assert ids(other_queries) != ids(base)
    assert select(CUSTOM, data=data, seed=1, example_seed=0).examples != base.examples


@pytest.mark.parametrize("change", [{"shots": 8}, {"example_seed": 1}, {"example_seed": 2}])
def test_other_examples_displace_only_their_own_rows(data, change):
    sample = select(CUSTOM, data=data, limit=20, shots=0).queries
    selection = select(CUSTOM, data=data, limit=20, **change)
    assert len(selection.queries) == 20
    assert all(q in selection.queries or q.input in dict(selection.examples) for q in sample)


def test_more_shots_extend_the_same_examples(data):
    assert select(CUSTOM, data=data, shots=8).examples[:4] == select(CUSTOM, data=data).examples


def test_a_limit_past_the_end_takes_every_row(data):
    assert len(select(CUSTOM, data=data, limit=200).queries) == 46


def test_the_digest_follows_the_rows_not_the_bytes(data, write):
    identity = select(CUSTOM, data=data).identity
    assert (identity["source"], identity["rows"]) == ("data.jsonl", 50)
    swapped = [{"OUTPUT": row["output"], "Input": row["input"]} for row in ROWS]
    assert select(CUSTOM, data=write("crlf.csv", swapped)).identity["digest"] == identity["digest"]
    edited = write("edited.jsonl", [*ROWS[:-1], {"input": "q49", "output": 0}])
    assert select(CUSTOM, data=edited).identity["digest"] != identity["digest"]


def test_only_columns_in_use_count_in_the_digest(write):
    def digest(**changes):
        row = {"prompt": "Go.", "code": "x = 1", "test_list": ["assert x"]} | changes
        return select(TASKS["mbpp"], data=write("a.jsonl", [row]), shots=0).identity["digest"]

    assert digest() == digest(note="new", ID=1, id=2)
    assert digest() != digest(test_imports=["import math"])


def test_named_keys_reach_the_grader(write):
    data = write("reversed.csv", [{"Input": "Peru", "Output": "Lima"}])
    (query,) = select(CUSTOM, data=data, shots=0, input_key="OUTPUT", output_key="input").queries
    assert (query.input, query.gold) == ("Lima", "Peru")
    assert CUSTOM.grade("Peru", query.row)


def test_selecting_mbpp_runs_no_code(write, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    data = write("mbpp.csv", [{"text": "Go.", "code": code, "test_list": '["assert 1"]'}])
    (query,) = select(TASKS["mbpp"], data=data, shots=0).queries
    assert not (tmp_path / "ran").exists()
    assert TASKS["mbpp"].grade(query.gold, query.row)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("name", "source", "rows", "pool", "config"),
    [
        ("gsm8k", "openai/gsm8k", 5, "openai/gsm8k", "main"),
        ("math", "EleutherAI/hendrycks_math", 35, "EleutherAI/hendrycks_math", "precalculus"),
        ("math500", "HuggingFaceH4/MATH-500", 5, "EleutherAI/hendrycks_math", "precalculus"),
        ("mbpp", "google-research-datasets/mbpp", 5, "google-research-datasets/mbpp", "full"),
    ],
)
def test_hub_tasks_score_the_test_split_and_show_train(hub, name, source, rows, pool, config):
    selection = select(TASKS[name])
    assert (selection.identity["source"], ids(selection)) == (source, list(range(rows)))
    assert {query.input.split()[0] for query in selection.queries} == {"test"}
    assert [text.split()[0] for text, _ in selection.examples] == ["train"] * 4
    assert hub[-1] == (pool, config, "train")


def test_the_hub_is_asked_only_for_what_is_needed(hub, write):
    rows = write("rows.jsonl", [{"question": f"q{n}", "answer": n} for n in range(5)])
    select(TASKS["gsm8k"], data=rows)
    assert hub == []
    select(TASKS["gsm8k"], pool=rows)
    select(TASKS["gsm8k"], shots=0)
    assert hub == [("openai/gsm8k", "main", "test")] * 2


def test_an_unreachable_hub_points_to_a_local_file(hub, monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("no\nroute")

    monkeypatch.setattr(sys.modules["datasets"], "load_dataset", offline)
    with pytest.raises(OSError, match=r"openai/gsm8k from the hub \(no route\).*local file"):
        select(TASKS["gsm8k"])


@pytest.mark.parametrize(
    ("name", "row", "cause"),
    [
        ("custom", {"q": "a", "output": "b"}, "no 'input' key; the keys here are 'q', 'output'"),
        ("custom", {"input": "a", "output": " "}, "'output' is empty"),
        ("gsm8k", {"question": "a", "answer": "2 + 2 = 4"}, "'answer' must be a number"),
        ("gsm8k", {"question": ["a"], "answer": "4"}, "'question' is a list"),
        ("gsm8k", {"answer": "4"}, "no 'question' key"),
        ("math", {"problem": "a", "solution": "It is 4."}, "'solution' has no .boxed"),
        ("mbpp", {"text": "a", "code": "b", "test_list": []}, "'test_list' must be a list"),
        ("mbpp", {"text": "a", "code": "b", "test_list": "['c']"}, "'test_list' is not a JSON"),
        ("sudoku", {"input": "123", "output": "1234"}, "'input' must be a 4x4 grid"),
        ("countdown", {"input": "1 2 3", "output": "1+2=3"}, "'input' must be whole numbers"),
        ("countdown", {"input": "1,2,4", "output": "1+2=4"}, "the row's own 'output' is not"),
        ("countdown", {"input": "9,4,2", "output": "11"}, "'output' holds the target"),
        ("gsm8k", {"question": "a", "answer": "4", "Answer": "5"}, "'answer' appears twice"),
    ],
)
def test_an_unusable_row_is_refused_with_its_place(write, name, row, cause):
    with pytest.raises(ValueError, match=f"bad.jsonl, line 1: {cause}"):
        select(TASKS[name], data=write("bad.jsonl", [row]), shots=0)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("custom", {"shots": -1}, "shots must be"),
        ("custom", {"limit": 0}, "limit must be"),
        ("custom", {"shots": 51}, "data.jsonl has only 50 distinct inputs"),
        ("custom", {"shots": 50}, "leave no row of data.jsonl to score"),
        ("custom", {"data": None}, "no data of its own"),
        ("gsm8k", {"input_key": "prompt"}, "don't apply to gsm8k"),
    ],
)
def test_bad_arguments_name_the_cause(data, name, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        select(TASKS[name], **{"data": data, **arguments})
