"""The model that ships in the package, its tasks, and the script that trains it."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file

import dllm_fast
from dllm_fast import Prompt
from dllm_fast.evaluation import grade
from dllm_fast.evaluation.selection import select
from dllm_fast.tasks import get_task, sudoku
from tests.support import FIXTURES, ROOT, needs_cuda, needs_gpu
from training import documents, train

TASKS = {"sudoku": sudoku.with_clues(5), **{n: get_task(n) for n in ("arithmetic", "cipher")}}
FLOORS = {"sudoku": 0.7, "arithmetic": 0.4, "cipher": 0.4}
TARGETS = [
    pytest.param("cpu", "float32", "cpu", marks=pytest.mark.slow),
    *(pytest.param("cuda", "bfloat16", name, marks=needs_gpu) for name in ("torch", "triton")),
    pytest.param("cuda", "bfloat16", "cuda", marks=needs_cuda),
]


@pytest.fixture(scope="module")
def pocket():
    return dllm_fast.load("pocket", "cpu")


def vanilla(model, task, shots=4, **options):
    """Accuracy on eight queries for each of three seeds."""
    options |= {name: getattr(task, name) for name in ("template", "instruction", "gen_length")}
    right = []
    for seed in range(3):
        chosen = select(task, shots=shots, limit=8, seed=seed)
        for query in chosen.queries:
            answer = dllm_fast.decode(model, query.input, chosen.examples, score=None, **options)
            right.append(task.grade(answer.text, query.row))
    return sum(right) / len(right)


@pytest.mark.parametrize(("device", "dtype", "kernels"), TARGETS)
@pytest.mark.parametrize("name", TASKS)
def test_accuracy_stays_above_its_floor(name, device, dtype, kernels):
    model = dllm_fast.load("pocket", device, dtype)
    assert vanilla(model, TASKS[name], backend=kernels) >= FLOORS[name]


@pytest.mark.slow
def test_the_cipher_cannot_be_known_without_examples(pocket):
    assert vanilla(pocket, TASKS["cipher"], shots=0) == 0


def test_it_is_small_and_a_folder_of_its_name_wins(tmp_path, monkeypatch, pocket):
    folder = ROOT / "dllm_fast/models/pocket"
    assert sum(x.numel() for x in load_file(folder / "model.safetensors").values()) <= 2_000_000
    assert sum(path.stat().st_size for path in folder.iterdir()) <= 4_000_000
    shutil.copytree(FIXTURES / "tiny-dream", tmp_path / "pocket")
    monkeypatch.chdir(tmp_path)
    assert (pocket.family, dllm_fast.load("pocket", "cpu").family) == ("llada", "dream")


@pytest.mark.parametrize(
    ("text", "right"),
    [("7\n+5=2\n*3=6\n#### 6", True), ("#### 6", True), ("#### 66", False), ("*3=6", False)],
)
def test_arithmetic_is_graded_by_its_final_answer(text, right):
    assert grade("arithmetic", text, {"input": "7+5*3"}) == right


def test_worked_answers_vary_in_length_and_fit(pocket):
    task = TASKS["arithmetic"]
    lengths = {len(pocket.tokenizer.encode(row["output"])) for row in task.test.load()}
    assert lengths == {30, 35, 40}
    assert max(lengths) + len("\n\n") <= task.gen_length


def test_a_seed_draws_one_key_for_its_examples_and_queries():
    def key(seed):
        chosen = select(TASKS["cipher"], seed=seed)
        pairs = [*chosen.examples, *((query.input, query.gold) for query in chosen.queries)]
        return {letters for x, y in pairs for letters in zip(x, y, strict=True)}

    assert len(key(0)) == len(key(1)) == 14
    assert key(0) != key(1)


@pytest.mark.slow
def test_clues_are_an_option(cli, tmp_path):
    assert {row["input"].count("0") for row in TASKS["sudoku"].test.load()} == {11}
    command = "eval", "sudoku", "--model=pocket", "--out", tmp_path
    cli(*command, "--clues=3", error="clues must be an integer from 4 to 15")
    assert "5-clues" in cli(*command, "--clues=5", "--limit=1", "--shots=1")


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("name", TASKS)
def test_a_training_document_is_the_row_that_eval_builds_with_its_last_separator(
    pocket, name, chat
):
    task = TASKS[name]
    first, query, last = select(task, shots=3, limit=1).examples
    ids, (answer,) = documents.document(pocket, task, [first, query, last], [0, 1, 0], chat)
    frame = {"chat": True} if chat else {"template": task.template}
    prompt = Prompt.from_text(
        pocket, query[0], [first, last], instruction=task.instruction, **frame
    )
    assert pocket.tokenizer.decode(ids[answer.start : answer.stop]).startswith(query[1])
    ids[answer.start : answer.stop] = [pocket.mask_id] * len(answer)
    assert ids == [*prompt.row(1, task.gen_length, pocket.mask_id).ids, *prompt.after]


def test_held_out_puzzles_are_never_trained_on(pocket):
    def text(held_out):
        data = documents.batch(pocket, TASKS["sudoku"], 200, 0, held_out, random.Random(0))
        return pocket.tokenizer.decode(data.targets[0], skip_special_tokens=True)

    puzzle = text(()).split("Input:\n")[1][:19]
    assert puzzle in text(())
    assert puzzle not in text({puzzle})


@pytest.mark.slow
def test_training_resumes_to_the_same_weights(tmp_path, monkeypatch, request, pocket):
    monkeypatch.setattr(train, "TOKENS", dict.fromkeys(train.TOKENS, 1))
    request.addfinalizer(lambda: torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False))
    for folder, stop in (("whole", 2), ("resumed", 1), ("resumed", 2)):
        train.train(tmp_path / folder, train.pocket(set())._replace(steps=2), stop, compiled=False)
    whole, resumed = (dllm_fast.load(tmp_path / name / "pocket") for name in ("whole", "resumed"))
    assert whole.fingerprint == resumed.fingerprint
    assert whole.tokenizer.get_vocab() == pocket.tokenizer.get_vocab()
