"""A user's own examples, grader, scores, vote and choices, from Python and from the command."""

import dataclasses
import json
import warnings

import pytest
import torch
import transformers

from dllm_fast import Model, Sampler, route
from dllm_fast.evaluation import evaluate, read_run
from dllm_fast.evaluation.reporting import accuracy_table
from dllm_fast.evaluation.selection import warn_of_missing_classes
from tests.support import MODEL, ROOT, jsonl, tiny

SUMS = [{"input": f"{i} + {i}", "output": 2 * i, "even": i % 2 == 0} for i in range(8)]
SMALL = dict(data=SUMS, shots=2, gen_length=4)


def wobble(placement):
    return float(placement.trace.std()) + sum(placement.tokens) / 1e3


def test_given_examples_keep_their_order_and_are_no_queries(cli, tmp_path):
    data = jsonl(tmp_path / "data.jsonl", SUMS)
    shown = jsonl(tmp_path / "shown.jsonl", [SUMS[i] for i in (5, 1, 5, 3, 0)])
    command = ["eval", "custom", *MODEL, "--data", data, "--examples", shown]
    assert "4 of 4 queries scored" in cli(*command, "--out", tmp_path / "run")
    assert [y for _, y in read_run(tmp_path / "run").like()["examples"]] == [
        "10",
        "2",
        "10",
        "6",
        "0",
    ]
    cli(*command, "--shots", 2, "--out", tmp_path / "other", error="so shots can't apply")


def test_python_resumes_the_commands_run(cli, tmp_path):
    data = jsonl(tmp_path / "data.jsonl", SUMS)
    cli("eval", "custom", *MODEL, "--data", data, "--limit", 2, "--out", tmp_path / "run")
    assert len(evaluate(tiny(), data=SUMS, gen_length=6, out=tmp_path / "run").records) == 4


def test_a_grader_from_a_file_reads_any_column_and_may_not_change(cli, tmp_path):
    data, file = jsonl(tmp_path / "data.jsonl", SUMS), tmp_path / "mine.py"
    command = ["eval", "custom", *MODEL, "--data", data, "--shots", 1, "--out", tmp_path / "run"]
    command += ["--grader", f"{file}:right"]
    cli(*command, error="--grader can't load")
    file.write_text("def right(text, row):\n    return row['odd']\n")
    cli(*command, error="the grader raised KeyError('odd') on query")
    file.write_text("def right(text, row):\n    return 'yes'\n")
    cli(*command, error="must return True or False, got 'yes'")
    file.write_text("def right(text, row):\n    return row['even']\n")
    cli(*command)
    records = read_run(tmp_path / "run").records
    assert [r["placements"][0]["correct"] for r in records] == [r["id"] % 2 == 0 for r in records]
    file.write_text("def right(text, row):\n    return not row['even']\n")
    cli(*command, error="grader has changed")
    cli(*command[:-2], error="with grader 'right()', not None")


def test_a_score_of_a_stored_run_sees_what_route_shows_it(tmp_path):
    run, seen = evaluate(tiny(), out=tmp_path, traces=True, token_budget=1, **SMALL), []
    added = read_run(tmp_path, {"Wobble": wobble, "Spy": lambda p: seen.append(p) or 0})
    live = [route(tiny(), r["input"], run.like()["examples"], 4, score=wobble) for r in run.records]
    assert [p.to_dict() for p in seen] == [p.to_dict() for r in live for p in r.placements]
    assert [*added.added_scores["Wobble"].picks.values()] == [result.position for result in live]
    assert "Wobble" in added.summary()["accuracy"]


def test_the_command_adds_a_row_and_names_what_a_run_did_not_keep(cli, tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(
        "def first(p):\n    return -p.position\ndef calm(p):\n    return p.trace.min()\n"
        "def broken(p):\n    return 1 / 0\nVote = first\n"
    )
    report = ["report", ROOT / "tests/stored/run-v1", "--score"]
    assert json.loads(cli(*report, f"{file}:first", "--json"))["accuracy"]["first"] == 4 / 12
    cli(*report, f"{file}:calm", error="trace, which the run didn't keep; make a run with --traces")
    cli(*report, f"{file}:broken", error="the score broken() failed: ZeroDivisionError")
    cli(*report, f"{file}:Vote", error="'Vote' can't name a new row")
    cli(*report, f"{file}:absent", error="has no function 'absent'")
    cli(*report, "first", error="--score takes FILE.py:NAME")


def test_a_score_function_has_its_row_and_like_asks_for_it(tmp_path):
    def least(placement):  # named as a score of ours is
        return sum(placement.tokens) % 97

    how = dict(data=[(f"{i} + 1", i) for i in range(32)], shots=2, gen_length=4, steps=1)
    how |= dict(score=least, sampler=Sampler(temperature=9))
    first = evaluate(tiny(), out=tmp_path / "a", **how)
    wanted = {r["input"]: r["placements"][r["position"]]["text"] for r in first.records}
    run = evaluate(tiny(), out=tmp_path / "b", grader=lambda x, r: x == wanted[r["input"]], **how)
    assert run.summary()["verdict"]["method"] == "least()"
    assert run.like()["score"] is read_run(run.folder).like(score=least)["score"] is least
    with pytest.raises(ValueError, match=r"needs the Python function least\(\)"):
        read_run(run.folder).like()
    with pytest.raises(ValueError, match="no search to calibrate"):
        _ = run.conditions


def test_a_vote_is_the_reports_vote(tmp_path):
    run = evaluate(tiny(), out=tmp_path, vote=len, score="least", **SMALL)
    examples = run.manifest["examples"]
    for record in run.records:
        result = route(tiny(), record["input"], examples, 4, vote=len, score="least")
        assert record["position"] == result.position
        assert [p["answer"] for p in record["placements"]] == [
            str(len(p.text)) for p in result.placements
        ]
    assert "Vote" in run.summary()["accuracy"]


@pytest.mark.filterwarnings("ignore:the 2 examples miss")
def test_choices_are_stored_with_their_probabilities(cli, tmp_path):
    labels = ["no", "yes indeed"]
    data = jsonl(tmp_path / "d.jsonl", [row | {"output": labels[row["even"]]} for row in SUMS])
    options = ["--choices", ",".join(labels), "--vote", "text", "--shots", 2, "--attention", 1]
    cli("eval", "custom", *MODEL, "--data", data, *options, "--traces", "--out", tmp_path / "run")
    run = read_run(tmp_path / "run", {"No": lambda p: p.probabilities["no"] * len(p.trace)})
    assert {"Auto-ICL", "No", "Vote"} <= run.summary()["accuracy"].keys()
    for record in run.records:
        winner = route(tiny(), record["input"], **run.like()).winner
        stored = record["placements"][winner.position]
        assert stored["probabilities"] == pytest.approx(winner.probabilities, abs=1e-5)
        assert (stored["text"], stored["finish_reason"]) == (winner.text, "choice")
        assert len(run.histories(record)) == 3


def test_a_draw_that_misses_a_class_and_a_gold_off_the_list_are_named(tmp_path):
    rows = [(f"item {i}", "abc"[i % 3]) for i in range(9)]
    with pytest.warns(UserWarning, match=r"the 1 examples miss 2 of the 3 classes \('"):
        evaluate(tiny(), data=rows, shots=1, limit=1, gen_length=2, out=tmp_path / "a")
    with pytest.warns(UserWarning, match="3 of 9 gold answers are none of the choices.*'c'"):
        evaluate(tiny(), data=rows, shots=0, choices=["a", "b"], out=tmp_path / "b")
    with pytest.warns(UserWarning, match=r"1 of the 4 classes \('d'\)"):
        warn_of_missing_classes(rows, rows, choices=[*"abcd"])
    with warnings.catch_warnings(action="error"):
        warn_of_missing_classes(rows[:3], rows)
        warn_of_missing_classes(rows[:1], [(x, x) for x, _ in rows])  # answers, not labels


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": [("a", "b", "c")]}, "data, row 0 is no"),
        ({"data": [{"q": "a"}]}, "data, row 0: no 'input' key"),
        ({"pool": 3}, "pool must be a file or a list"),
        ({"grader": "exact"}, "grader must be a function"),
        ({"score": None}, "score can't be None"),
        ({"token_budget": 0}, "token_budget must be an integer"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_stored(tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        evaluate(tiny(), out=tmp_path / "run", **SMALL | change)
    assert not (tmp_path / "run").exists()


def test_a_misspelt_setting_names_the_call_and_the_nearest(tmp_path):
    with pytest.raises(TypeError, match=r"evaluate\(\) takes no 'gen_len'.*'gen_length'"):
        evaluate(tiny(), out=tmp_path, data=SUMS, gen_len=4)


def wordpiece(answer):
    """A model with an uncased WordPiece vocabulary, which always says `answer`."""
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] - , . 1 5 200 河 马 e mail oslo so".split()  # noqa: SIM905
    tokenizer = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})
    ids = [*tokenizer(answer, add_special_tokens=False)["input_ids"], *[3] * 5][:5]
    logits = 20.0 * torch.eye(len(words))[ids]
    return Model(
        mask_id=4,
        tokenizer=tokenizer,
        eos_ids=(3,),
        forward=lambda rows, _: logits.expand(len(rows), -1, -1),
    )


@pytest.mark.parametrize(
    ("task", "answer", "gold", "right"),
    [
        ("custom", "河马", "河马", True),
        ("custom", "e-mail", "E-mail", True),
        ("custom", "e mail", "e-mail", False),
        ("custom", "oslo", "Oslo.", False),
        ("gsm8k", "so 1,200", "1200", True),
        ("gsm8k", "so 1.5", "1.5", True),
        ("gsm8k", "so 1 5", "15", False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*gold answers")
def test_an_answer_is_not_wrong_for_how_its_tokenizer_spells_it(
    tmp_path, task, answer, gold, right
):
    run = evaluate(wordpiece(answer), task, data=[("1", gold)], shots=0, gen_length=5, out=tmp_path)
    assert run.records[0]["placements"][0]["correct"] is right


def test_a_gold_that_the_tokenizer_cannot_write_is_named_and_never_matched(tmp_path):
    with pytest.warns(UserWarning, match="1 of 1 gold answers have a character.*'Łódź'"):
        run = evaluate(
            wordpiece("Kraków"), data=[("1", "Łódź")], shots=0, gen_length=5, out=tmp_path
        )
    assert run.records[0]["placements"][0]["correct"] is False


def test_a_run_with_no_examples_is_a_baseline_everywhere(cli, tmp_path):
    run = evaluate(tiny(), data=SUMS, examples=[], gen_length=2, attention=1, out=tmp_path)
    assert len(run.scored) == len(SUMS)
    assert [row[0] for row in accuracy_table(run.summary()).rows] == ["Vanilla"]
    assert route(tiny(), "0 + 0", **run.like()).text == run.records[0]["placements"][0]["text"]
    calibration = json.loads(cli("calibrate", "--run", tmp_path, "--coverage=0.5", "--json"))
    assert {tradeoff["agreement"] for tradeoff in calibration["tradeoffs"]} == {1}


@pytest.mark.filterwarnings("ignore:.*gold answers don't fit")
@pytest.mark.filterwarnings("ignore:1 of 1 gold answers don't fit")
def test_a_long_worked_solution_leaves_a_benchmarks_length_alone(tmp_path):
    data = [{"question": "?", "answer": "7" * 300 + "\n#### 7"}]
    run = evaluate(tiny(), "gsm8k", data=data, shots=0, steps=1, out=tmp_path)
    assert run.settings["gen_length"] == 256


def test_the_default_length_fits_every_gold_and_a_given_length_wins(tmp_path):
    seven, end = tiny().tokenizer.convert_tokens_to_ids("7"), tiny().eos_ids[0]

    def forward(ids, positions):  # forty sevens, and then the end
        said = torch.where(positions - positions[:, :1] < 40, seven, end)
        return 20.0 * torch.nn.functional.one_hot(said, 448)

    model = dataclasses.replace(tiny(), forward=forward)
    data = [(str(n), "7" * n) for n in (1, 2, 3, 40)]

    def run(name, **changes):
        how = dict(data=data, shots=0, steps=2, template="{input}={output}") | changes
        return evaluate(model, out=tmp_path / name, **how)

    assert run("short", data=data[:3]).settings["gen_length"] == 32
    assert run("fit", limit=1).settings["gen_length"] == 44
    grown = run("fit").summary()
    assert (grown["accuracy"]["Vanilla"], grown["out_of_masks"]) == (1 / 4, 0)
    cut = run("cut", gen_length=32).summary()
    assert (cut["gen_length"], cut["accuracy"]["Vanilla"], cut["out_of_masks"]) == (32, 0, 4)
    assert "4 of the chosen answers ran out of masks" in " ".join(accuracy_table(cut).notes)
    with pytest.raises(ValueError, match="the longest gold answer has 9,000 tokens"):
        run("endless", data=[("1", "7" * 9000)])
