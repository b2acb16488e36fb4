"""The grid, its estimate, and `dllm-fast reproduce` on a tiny checkpoint."""

import json
import re
import shutil
from pathlib import Path

import pytest

from dllm_fast.analysis import estimate, paper
from dllm_fast.analysis.figures.style import Chart
from dllm_fast.analysis.flops import count_flops, read_size
from dllm_fast.analysis.grid import MAIN, Cell, Grid
from dllm_fast.evaluation import read_run
from tests.analysis.runs import grades, make_run
from tests.commands import on_two_ranks, run_command

pytestmark = pytest.mark.usefixtures("one_image_of_each_kind")
FIXTURES = Path(__file__).parents[1] / "fixtures"
ROWS = {
    "gsm8k": lambda n: {"question": f"{n} + 1?", "answer": f"#### {n + 1}"},
    "math": lambda n: {"problem": f"${n}^2$?", "solution": f"$\\boxed{{{n * n}}}$"},
    "mbpp": lambda n: {
        "text": f"Set x to {n}.",
        "code": f"x = {n}",
        "test_list": [f"assert x == {n}"],
    },
    "countdown": lambda n: {"input": f"{n},1,{n + 1}", "output": f"{n}+1={n + 1}"},
}


def records(out):
    """Every query of every run, with the text of each placement."""
    runs = [read_run(manifest.parent) for manifest in sorted(out.glob("*/manifest.json"))]
    return {
        (run.folder.name, record["id"]): [placement["text"] for placement in record["placements"]]
        for run in runs
        for record in run.records
    }


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    for task, row in ROWS.items():
        (folder / f"{task}.jsonl").write_text("\n".join(json.dumps(row(n)) for n in range(1, 41)))
    return {task: folder / f"{task}.jsonl" for task in ROWS}


def parts(grid, model):
    return estimate.parts_table(grid, model, read_size(model)).rows


def quick(files, out, tasks):
    data = [f"--data={task}={files[task]}" for task in tasks if task in files]
    where = [f"--model={FIXTURES / 'tiny-llada'}", "--device=cpu", f"--out={out}"]
    return ["reproduce", "--quick", f"--tasks={','.join(tasks)}", *where, *data]


@pytest.fixture(scope="module")
def whole(files, tmp_path_factory):
    out = tmp_path_factory.mktemp("grid")
    run_command(*quick(files, out, paper.TABLE_1), "--allow-code-execution")
    return out


@pytest.mark.slow
def test_the_quick_grid_ends_in_its_figures(whole):
    figures = {path.stem for path in (whole / "figures").glob("*.pdf")}
    # The tiny model gets nothing right, so one run's accuracy has nothing to show.
    own = ("attention", "attention-layers", "order", "searches", "steps")
    assert figures == {
        "length-gsm8k",
        *(f"radar-{shots}shot" for shots in (3, 4, 6, 8)),
        *(f"{kind}-{task}" for kind in ("sensitivity", "shots") for task in paper.TABLE_1),
        *(f"{kind}-{task}-4shot-len4-set0" for kind in own for task in paper.TABLE_1),
    }
    page = (whole / "report.html").read_text(encoding="utf-8")
    assert page.count("<img") == len(figures)
    assert page.count("<td>Measured here: tiny-llada</td>") == 5
    assert "<td>The paper&#39;s: LLaDA</td><td>70.8</td>" in page


@pytest.mark.slow
def test_report_prints_the_sensitivity_and_sweeps_of_the_grids_runs(whole):
    text = run_command("report", *sorted(whole.glob("gsm8k-*")), "--markdown")
    for title in ("Sensitivity", "Accuracy by shots", "Accuracy by generation length"):
        assert text.count(f"### {title}: gsm8k") == 1


@pytest.mark.slow
def test_the_estimate_counts_the_passes_that_were_run(whole, files):
    grid, spent = Grid(list(paper.TABLE_1), files, quick=True), 0
    for cell in grid.cells():
        for record in read_run(whole / cell.name).records:
            extra = ("static_seconds" in record) + ("attention" in record) * (cell.shots + 1)
            spent += record["forward_passes"] + extra * cell.gen_length
    assert parts(grid, str(FIXTURES / "tiny-llada"))[-1][4] == f"{spent:,}"


@pytest.mark.slow
def test_table_2_runs_alone_with_fast_and_math_500(files, tmp_path):
    flags = "--table-2", "--fast", "--math500", f"--data=math500={files['math']}"
    run_command(*quick({}, tmp_path, ["math", "sudoku"]), *flags)
    found = records(tmp_path)
    assert {name for name, _ in found} == {
        f"{x}-4shot-len4-set0-fast" for x in ("math500", "sudoku")
    }
    run = read_run(tmp_path / "sudoku-4shot-len4-set0-fast")
    assert run.settings["sampler"]["share_examples"]
    assert all(
        placement["finished"] for record in run.records for placement in record["placements"]
    )
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert page.count("<td>Measured here: tiny-llada, with fast</td>") == 2
    assert "<td>math</td><td>The paper&#39;s: LLaDA</td><td>23.6</td>" in page


@pytest.mark.slow
def test_the_fast_grid_has_its_sweep_of_shots(files, tmp_path):
    run_command(*quick(files, tmp_path, ["gsm8k"]), "--fast")
    assert {"shots-gsm8k", "sensitivity-gsm8k"} <= {x.stem for x in tmp_path.glob("figures/*")}


@pytest.mark.slow
def test_a_second_call_does_only_what_is_missing(whole, files, tmp_path):
    for folder in whole.glob("countdown-*"):
        shutil.copytree(folder, tmp_path / folder.name)
    expected = records(tmp_path)
    torn = tmp_path / "countdown-4shot-len4-set1/records-0.jsonl"
    first, second = torn.read_bytes().splitlines(keepends=True)
    torn.write_bytes(first + second[:50])
    shutil.rmtree(tmp_path / "countdown-8shot-len4-set0")
    untouched = {path: path.read_bytes() for path in tmp_path.glob("*set0/records-*")}

    run_command(*quick(files, tmp_path, ["countdown"]))
    assert records(tmp_path) == expected
    assert torn.read_bytes().startswith(first)
    assert all(path.read_bytes() == content for path, content in untouched.items())


@pytest.mark.slow
def test_a_run_that_does_not_fit_is_named_on_the_page_and_fails_the_command(
    files, tmp_path, monkeypatch
):
    cells = [Cell(MAIN, "countdown", files["countdown"], 1, n) for n in (1, 4000)]
    monkeypatch.setattr(Grid, "cells", lambda *_: cells)
    monkeypatch.setattr("dllm_fast.analysis.page.charts", lambda runs: [])
    with pytest.raises(ValueError, match=f"the page lacks {cells[1].name}, in which"):
        run_command(*quick(files, tmp_path, ["countdown"]))
    assert f"<td>{cells[1].name}</td>" in (tmp_path / "report.html").read_text(encoding="utf-8")


def drawing_nothing():
    Chart.render = lambda chart, fmt: b""  # `whole` draws them


@pytest.mark.slow
def test_two_ranks_share_the_grid_and_one_writes_the_page(whole, files, tmp_path):
    printed = on_two_ranks(quick(files, tmp_path, ["countdown"]), tmp_path, drawing_nothing)
    assert printed.count("Wrote ") == 1
    alone = {key: texts for key, texts in records(whole).items() if key[0].startswith("countdown")}
    assert records(tmp_path) == alone
    assert [path.read_text().count("\n") for path in tmp_path.glob("*/records-*")] == [1] * 12


@pytest.fixture
def llada_8b(tmp_path):
    """Its config.json, and no weights."""
    config = json.loads((FIXTURES / "tiny-llada/config.json").read_text())
    config |= dict(d_model=4096, n_layers=32, n_heads=32, n_kv_heads=32, mlp_hidden_size=12288)
    (tmp_path / "config.json").write_text(json.dumps(config | {"embedding_size": 126464}))
    return str(tmp_path)


def test_a_dry_run_needs_no_weights_or_data_and_writes_nothing(llada_8b, tmp_path):
    text = run_command("reproduce", "--model", llada_8b, "--out", tmp_path / "out", "--dry-run")
    total = parts(Grid(list(paper.TABLE_1)), llada_8b)[-1]
    assert [*filter(None, total)] in [line.split() for line in text.splitlines()]
    cheapest = Grid(list(paper.TABLE_1), table_2=True, fast=True, math500=True)
    assert re.search(rf"The whole grid +{total[-1]} ", text)
    assert re.search(rf"--table-2 --math500 +[\d.]+ +{parts(cheapest, llada_8b)[-1][-1]}", text)
    assert not (tmp_path / "out").exists()


def test_gpu_hours_follow_from_the_models_size(llada_8b):
    # 4 x 160 + 60 + 256 = 956 tokens. A pass is 956 x (13.96 + 0.50) + 256 x 1.04 GFLOP = 14.09
    # TFLOP. 1,319 x 5 x 257 + (3 + 20 x 5) x 256 passes, at 500 TFLOP/s, are 13.5 hours.
    main = parts(Grid(["gsm8k"]), llada_8b)[0]
    assert main == ("Main runs", "gsm8k", "1", "1,319", "1,721,283", "13.5")
    # With fast, 8 of 86 passes compute 316 tokens, at 4.83 TFLOP, and the others 32, at 0.50.
    # 1,319 x 5 x 87 + 3 x 86 passes of 0.90 TFLOP are 0.29 hours.
    main = parts(Grid(["gsm8k"], fast=True), llada_8b)[0]
    assert main == ("Main runs", "gsm8k", "1", "1,319", "574,023", "0.3")


def test_a_masked_lms_size_is_read_too(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "distilbert", "dim": 12, "n_layers": 2}')
    flops = count_flops(read_size(str(tmp_path)), tokens=1, wanted=0, trimmed=False)
    assert flops.total == 2 * (2 * 12 * 144 + 4 * 12)


def test_a_folder_with_no_config_is_refused_in_one_line(tmp_path):
    with pytest.raises(ValueError, match=r"^can't read the size of [^\n]*$"):
        read_size(str(tmp_path))


def test_the_full_grid_has_no_run_twice_and_its_main_runs_first():
    cells = Grid([*paper.TABLE_1, "gsm8k"]).cells()
    assert len({cell.name for cell in cells}) == len(cells) == 5 * (5 + 4) + 3
    assert [(c.task, c.limit) for c in cells[:5]] == [(task, None) for task in paper.TABLE_1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tasks=custom"], "unknown task of the paper 'custom'"),
        (["--data=gsm8k"], "--data takes TASK=FILE"),
        (["--tasks=sudoku", "--data=math=x.jsonl"], "--data names 'math'"),
        (["--math500", "--data=math=x.jsonl"], "give its file as --data math500=FILE"),
        (["--limit=0"], "--limit must be an integer"),
        (["--tasks=mbpp"], "pass --allow-code-execution"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        run_command("reproduce", "--model", FIXTURES / "tiny-dream", "--out", tmp_path, *options)
    assert not list(tmp_path.iterdir())


def test_measured_figures_and_the_papers_are_labelled_apart():
    run = make_run(
        grades([1, 2, 2, 2, 3], 4), confidence=[[0.5, 0.9, 0.5, 0.5, 0.5]] * 4, task="math"
    )
    other = make_run(grades([2] * 5, 4), task="math", example_seed=1)
    ours, llada, _ = paper.accuracy_beside_paper([run]).rows
    assert ours == ("math", "Measured here: toy", "75.0", "25.0", "50.0", "50.0", "75.0", "4", "4")
    assert llada[1:3] == ("The paper's: LLaDA", "23.6")
    # In right answers, the columns deviate by 0.2 on average and the rows by sqrt(0.4) / 2.
    assert paper.ratio_beside_paper([run, other]).rows == [("math", "1.132", "0.632", "2", "4")]


def test_a_run_whose_queries_all_failed_has_no_accuracy_beside_the_papers():
    run = make_run(grades([1] * 5, 1), task="math", failed={0})
    assert paper.accuracy_beside_paper([run]).rows[0][2:8] == (*"-----", "0")
