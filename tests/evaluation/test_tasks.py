import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import permutations, product

import pytest

from dllm_fast.evaluation import grade
from dllm_fast.tasks import TASKS, get_task
from dllm_fast.tasks.math_judge import Judge
from tests.support import DATA, needs_data

grade_code = partial(grade, "mbpp", allow_code_execution=True)

GRID = "1234\n3412\n2143\n4321"
ROWS = {
    "gsm8k": {"question": "Six sevens?", "answer": "6 * 7 = <<6*7=42>>42\n#### 42"},
    "math": {"problem": "Halve 1.", "solution": "It is\n\n$\\boxed{\\frac{1}{2}}$."},
    "math500": {"problem": "Halve 1.", "solution": "$\\boxed{1/2}$", "answer": "\\frac{1}{2}"},
    "mbpp": {
        "text": "Add 1.",
        "code": "def f(x):\r\n\treturn x+1",
        "test_list": ["assert f(1)==2"],
    },
    "sudoku": {"input": "1030\n0400\n0000\n0000", "output": GRID},
    "countdown": {"input": "2,3,5,25", "output": "2+3=5,5*5=25"},
    "arithmetic": {"input": "7+5-8*3", "output": "7\n+5=2\n-8=4\n*3=2\n#### 2"},
    "cipher": {"input": "ABBA", "output": "CAAC"},
    "custom": {"input": "Peru", "output": "Lima"},
}


def shared_rows(pattern):
    files = sorted(DATA.glob(pattern))
    assert files
    return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]


def test_an_unknown_task_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'gsm'.*gsm8k, math, math500, mbpp, sudoku, countdown"):
        get_task("gsm")


@pytest.mark.parametrize("name", TASKS)
def test_an_examples_output_is_a_right_answer_that_no_stop_string_cuts(name):
    task = TASKS[name]
    output = task.pair(ROWS[name])[1]
    assert task.grade(output, ROWS[name]) is True
    assert task.extract(output)
    assert not any(stop in output for stop in task.stop or ())


@pytest.mark.parametrize("name", [name for name in TASKS if TASKS[name].stop])
def test_a_stop_string_comes_before_the_next_example(name):
    opening, closing = TASKS[name].template.split("{output}")
    between = closing + "\n\n" + opening.partition("{input}")[0]
    assert any(
        between.lstrip("\n").startswith(s) or between.startswith(s) for s in TASKS[name].stop
    )


@pytest.mark.parametrize("name", [name for name in TASKS if name != "math500"])
def test_garbage_is_wrong_and_never_raises_in_any_thread(name):
    rng = random.Random(0)
    noise = "".join(rng.choices("0123456789+-*/=,.(){}\\$^ \n\0é٣", k=2000))
    repeats = [unit * 3000 for unit in ("99", ",111", "1+1=2,", "(", " ", "-", "#", "```\n")]
    repeats += [unit * 3000 for unit in ("#### ", "\\boxed{", "`", "~", "x\n\n")]
    texts = ["", "\ud800", "1/0=0", "1/0+1=1", "\\boxed{", "\\boxed{}", noise, *repeats]

    def judge(text):
        assert isinstance(TASKS[name].extract(text), str | None)
        return grade(name, text, ROWS[name], allow_code_execution=True)

    if name == "math":  # each text that overruns costs seconds; the judge's own test has one
        texts = [text[:60] for text in texts]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(judge, texts)) == [False] * len(texts)
    assert TASKS[name].extract("") is None


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("3 + 4 = 7\n#### 8\nthen 9 #### 10", "8"),
        ("3 + 4 = 7, so $1,234,567.00.", "1234567"),
        ("It is 7.\n####", "7"),
        ("#### -$05.50", "-5.5"),
        ("#### \u22123", "-3"),
        ("16-3", "3"),
        ("1,2,30", "30"),
        ("about .5", "0.5"),
        ("wait...100", "100"),
        ("-0.0", "0"),
        ("#### 18/5", "18/5"),
        ("#### 9007199254740993", "9007199254740993"),
        ("no idea", None),
        ("#### Step 1\n6 * 7 = 42\n#### 42", "42"),
        ("#### Solution\n6 rows of 7.\nThe answer is 42.", "42"),
        ("#### 1. Count\n6 * 7 = 42", "42"),
        ("##### 6 rows\nhold 42", "42"),
        ("#### Answer\n6 * 7 = 42", "42"),
        ("#### **Final answer:** $42\nThat fills 6 rows.", "42"),
        ("#### 42 seats in 6 rows", "42"),
        ("That is $\\boxed{42}$ seats in 6 rows.", "42"),
        ("\\boxed{6}, no: \\boxed{6 \\times 7 = \\mathbf{42} \\text{ in 6 rows}}", "42"),
        ("\\boxed{-\\$1{,}200} in 3 days", "-1200"),
        ("\\boxed{\\frac{18}{5}}", "18/5"),
    ],
)
def test_gsm8k_reads_the_marked_number_else_the_last(text, answer):
    assert TASKS["gsm8k"].extract(text) == answer


@pytest.mark.parametrize(
    ("text", "row", "right"),
    [
        ("So $\\boxed{0.5}$.", ROWS["math"], True),
        ("The final answer is $\\dfrac12$.", ROWS["math500"], True),
        ("Not 1/2 but $\\boxed{2}$.", ROWS["math500"], False),
        ("\\boxed{1+x^2}", {"answer": "x^2 + 1"}, True),
        ("\\boxed{7}", {"answer": 7}, True),
        ("\\boxed{1, -2}", {"solution": "$\\boxed{-2}$ and $\\boxed{1}$"}, True),
        ("\\boxed{1}", {"solution": "$\\boxed{-2}$ and $\\boxed{1}$"}, False),
    ],
)
def test_math_compares_values_not_spellings(text, row, right):
    assert grade("math", text, row) is right


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("7t", ["7 t", "t \\cdot 7"], ["7", "7s"]),
        ("7", ["7 m", "7cm", "7\\text{ cm}^2"], ["7t", "7ab", "7\\text{ million}"]),
        ("x^2 + s", ["s + x^2"], ["x^2 + t"]),
        ("314_6", ["314_{6}", "314"], ["314_9"]),
        ("9\\text{ a.m.}", ["9 am", "9"], ["9\\text{ p.m.}"]),
        ("2\\text{ ft } 3\\text{ in}", [], ["2", "2\\text{ ft } 4\\text{ in}"]),
        ("\\frac{1}{3^{60}}", ["3^{-60}"], ["\\frac{1}{3^{59}}", "0.0"]),
        ("(1, 10^{-30})", ["(1, 100^{-15})"], ["(1, 10^{-31})"]),
        ("0.0000001", ["10^{-7}"], ["0.0000002"]),
        ("\\frac \\pi4 + 2", ["2 + \\frac{\\pi}{4}"], ["\\frac \\pi5 + 2", "2"]),
        ("\\frac13", ["0.333333"], ["0.33"]),
        ("5\\%", ["5", "0.05"], ["50"]),
    ],
)
def test_math_counts_the_symbols_that_math_verify_drops(gold, right, wrong):
    answers = [gold, *right, *wrong]
    passed = [a for a in answers if grade("math", f"\\boxed{{{a}}}", {"answer": gold})]
    assert passed == [gold, *right]


def test_math_answers_that_differ_in_a_dropped_symbol_vote_apart():
    answers = ["7", "7t", "7_8", "7_9", "7\\text{ million}"]
    assert len({TASKS["math"].extract(f"\\boxed{{{answer}}}") for answer in answers}) == 5


def test_equal_math_answers_vote_together():
    texts = ["$\\boxed{\\frac12}$", "So we get \\boxed{0.5}.", "It is 1/2", "\\boxed{0.25}"]
    assert [TASKS["math"].extract(text) for text in texts] == ["1/2", "1/2", "1/2", "1/4"]


def test_the_math_judge_gives_up_on_a_tower_and_recovers():
    judge = Judge(seconds=0.5)
    assert judge.ask("verify", "$2$", "$1+1$") is True
    start = time.monotonic()
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(judge.ask, "verify", "$2$", "$9^{9^{9^{9}}}$").result() is None
    assert time.monotonic() - start < 4
    assert judge.ask("verify", "$2$", "$1+1$") is True
    judge.close()


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("Here:\n```python\ndef f(x): return x + 1\n```\nDone.", True),
        ("def f(x): return x + 1\n[DONE]\n\nTask: more", True),
        ("```python\nassert f(1) == 2\n```\n```python\ndef f(x): return x\n```", False),
        ("def f(x): return x", False),
        ("import sys; sys.exit(0)", False),
    ],
)
def test_mbpp_runs_the_tests_from_a_list_or_a_csv_cell(text, right):
    assert grade_code(text, ROWS["mbpp"]) is right
    assert grade_code(text, {"test_list": '["assert f(1) == 2"]'}) is right


@pytest.mark.parametrize(
    "reply",
    [
        "```python\n{}```",
        "```python\n{}``` That adds 1.",
        "Here: ```python\n{}\n    ```\nIt's `f`.",
        "Here:\n```\n{}",
        "```py\n{}\n\nThis adds 1.\n\nIt is `f`.",
        "~~~python\n{}\n~~~",
        "````python\n{}\n``",
        "{}\n```\nThat adds 1.",
        "{}\n```",
        "{}",
        "```python\n{}\n```\nUse it so:\n```python\nf(1)\n```",
    ],
)
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_mbpp_finds_the_code_however_it_is_fenced(reply, line_end):
    code = 'def f(x):\n    """As in\n    ```\n    f(1)\n    ```\n    """\n    return x + 1'
    for program in (code, "import re  # `re`\ndef f(x):\n    return re.sub('\\d', '', x)"):
        assert TASKS["mbpp"].extract(reply.format(program).replace("\n", line_end)) == program


@pytest.mark.parametrize(
    "reply", ["1. So:\n   ```python\n   def f(): pass\n   ```", "So: ```python def f(): pass```"]
)
def test_mbpp_finds_a_fence_in_a_list_or_on_one_line(reply):
    assert TASKS["mbpp"].extract(reply) == "def f(): pass"


def test_sanitized_mbpp_has_a_prompt_and_imports():
    row = {"prompt": "Halve.", "code": "def f(n): return n / 2", "test_imports": ["import math"]}
    row["test_list"] = ["assert math.isclose(f(3), 1.5)"]
    assert TASKS["mbpp"].pair(row)[0].startswith("Halve.\nTests:")
    assert grade_code(row["code"], row)
    assert not grade_code(row["code"], row | {"test_imports": []})


def test_countdown_never_takes_an_operand_for_a_target_that_is_in_the_output():
    with pytest.raises(ValueError, match="'output' holds the target"):
        grade("countdown", "9+4=13,13-2=11", {"input": "9,4,2", "output": 11})
    assert grade("countdown", "9+4=13,13-2=11", {"input": "9,4,2,11", "output": 11})


def test_mbpp_sets_up_after_the_solution():
    row = {"test_setup_code": "root = Node()", "test_list": ["assert root.size == 1"]}
    assert grade_code("class Node: size = 1", row)


def test_mbpp_shows_the_tests_and_plain_line_ends():
    shown = TASKS["mbpp"].pair(ROWS["mbpp"])
    assert shown == ("Add 1.\nTests:\nassert f(1)==2", "def f(x):\n\treturn x+1")


@pytest.mark.parametrize(
    ("text", "right"),
    [
        ("1234\n3412\n4123\n2341", True),  # not the gold, but valid
        ("\n1 2 3 4\r\n3 4 1 2\r\n2 1 4 3\r\n4 3 2 1 ", True),
        ("2134\n3412\n1243\n4321", False),  # valid, but moves a clue
        ("1234\n3412\n2143\n2143", False),  # columns
        ("1234\n2413\n3142\n4321", False),  # boxes
        (GRID + "1", False),
        (GRID[:-1] + "0", False),
    ],
)
def test_sudoku_wants_a_valid_grid_that_keeps_the_clues(text, right):
    assert grade("sudoku", text, ROWS["sudoku"]) is right


@pytest.mark.parametrize(
    ("numbers", "text", "right"),
    [
        ("2,3,5,25", "3 + 2 = 5,\n5 * 5 = 25.0", True),
        ("3,5,10,8", "3-5=-2,10+-2=8", True),
        ("1,2,8,4", "1/2=0.5,8*0.5=4", True),
        ("3,3,8,8,24", "8/3=8/3,3-8/3=1/3,8/(1/3)=24", True),
        ("1,3,9,3", "1/3=0.3333333333333333,9*0.3333333333333333=3", False),
        ("7,2,3", "7/2=3", False),
        ("2,3,1,5", "99*1=99,2+3=5", False),
        ("2,3,5,50", "2+3=5,5+5+(40)=50", False),
        ("2,3,1,5", "2+3=5", False),  # leaves a number out
        ("2,3,7", "2+2=4,4+3=7", False),  # uses one twice
        ("2,2,3,7", "2+2=4,4+3=7", True),
        ("2,3,5,26", "2+3=5,5*5=25", False),
        ("2,2,5,0", "2-2=0,5/0=0", False),
        ("2,3,8", "2**3=8", False),
        ("12,3,15", "1 2+3=15", False),
    ],
)
def test_countdown_uses_each_number_once_in_exact_arithmetic(numbers, text, right):
    assert grade("countdown", text, {"input": numbers}) is right


def test_countdown_spellings_vote_together():
    assert TASKS["countdown"].extract(" 1 / 2 = 0.50, 8 * 0.5 = 4.0") == "1/2=1/2,8*(1/2)=4"


def test_custom_is_an_exact_match_but_for_outer_whitespace():
    verdicts = [grade("custom", text, ROWS["custom"]) for text in (" Lima\n", "lima", "Lima.")]
    assert verdicts == [True, False, False]
    assert grade("custom", "12", {"output": 12})


def test_generated_sudokus_have_ten_clues_and_one_solution():
    rows = TASKS["sudoku"].test.load()
    assert len({row["input"] for row in rows}) == 500
    for row in rows:
        lines = row["input"].split()
        assert row["input"].count("0") == 6
        orders = ["".join(order) for order in permutations("1234")]
        fits = [[o for o in orders if re.fullmatch(line.replace("0", "."), o)] for line in lines]
        solutions = [
            "\n".join(grid)
            for grid in product(*fits)
            if all(len(set(column)) == 4 for column in zip(*grid, strict=True))
            and all(len(set(grid[r][:2] + grid[r + 1][:2])) == 4 for r in (0, 2))
        ]
        assert solutions == [row["output"]]


def test_generated_countdowns_have_four_numbers_and_a_solution_that_fits():
    task = TASKS["countdown"]
    rows = task.test.load()
    assert len({row["input"] for row in rows}) == 500
    for row in rows:
        assert re.fullmatch(r"(\d\d?,){4}\d{2,3}", row["input"])
        assert len(row["output"]) < task.gen_length
        assert task.grade(row["output"], row)


@needs_data
@pytest.mark.parametrize(
    ("name", "files"),
    [("gsm8k", "gsm8k/*"), ("sudoku", "sudoku/*"), ("countdown", "countdown/*")],
)
def test_every_real_gold_is_right_and_a_damaged_one_wrong(name, files):
    task = TASKS[name]
    for row in shared_rows(files):
        gold = row[task.columns[1]]
        assert task.grade(gold, row), row
        assert not task.grade(gold[:-1] + ("2" if gold[-1] == "1" else "1"), row), row
        assert not any(stop in gold for stop in task.stop)


@needs_data
def test_every_real_word_is_right_and_a_damaged_one_wrong():
    rows = [row for file in DATA.glob("words/*") for row in json.loads(file.read_bytes())]
    assert len(rows) == 3093
    assert all(grade("custom", row["output"], row) for row in rows)
    assert not any(grade("custom", row["output"] + "s", row) for row in rows)


@needs_data
def test_real_math_golds_are_right_and_damaged_ones_wrong():
    rows = shared_rows("math/*")
    differing_boxes = [row for row in rows if len(set(row["boxes"])) > 1]
    for row in random.Random(0).sample(rows, 100) + differing_boxes:
        solution = " and ".join(f"$\\boxed{{{box}}}$" for box in row["boxes"])
        assert grade("math", solution, {"solution": solution}), row
        assert not grade("math", "$\\boxed{987654321}$", {"solution": solution}), row


@pytest.mark.slow
@needs_data
def test_real_mbpp_solutions_are_right_and_damaged_ones_wrong():
    rows = {row["task_id"]: row for row in shared_rows("mbpp/*")}
    need_setup, define_check = [367, 927], [56, 349, 899, 967]
    for task_id in random.Random(0).sample(sorted(rows), 20) + need_setup + define_check:
        row = rows[task_id]
        assert grade_code(row["code"], row), task_id
        assert not grade_code(re.sub(r"\breturn\b", "raise", row["code"]), row), task_id


def test_a_models_code_runs_only_with_consent(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')\ndef f(x): return x + 1"
    for consent in ({}, {"allow_code_execution": "no"}):
        with pytest.raises(ValueError, match="allow_code_execution"):
            grade("mbpp", code, ROWS["mbpp"], **consent)
    assert not (tmp_path / "ran").exists()
    assert grade_code(code, ROWS["mbpp"])
    assert (tmp_path / "ran").exists()
