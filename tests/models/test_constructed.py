"""The constructed model, on which placement matters: its data, its checkpoint and its benchmark."""

import random
from itertools import pairwise
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file

import dllm_fast
from tests.support import ROOT
from training import drift, train, validate


def shown(pair):
    return dict(zip(*pair, strict=True))


def agreement(pairs):
    """On the letters that both examples of a pair hold, how often they mean the same."""
    return fmean(a[x] == b[x] for a, b in pairs for x in a.keys() & b.keys())


def test_only_neighbours_agree_on_the_drifting_key():
    rows = [[*map(shown, drift.drifting(3, 14, random.Random(n)))] for n in range(200)]
    assert agreement(pair for row in rows for pair in pairwise(row)) == 1
    # Letters that the middle example lacks are shuffled among six or more.
    apart = [({x: y for x, y in a.items() if x not in b}, c) for a, b, c in rows]
    assert agreement(apart) < 0.2


def test_a_test_set_has_one_key():
    examples, queries = drift.example_set("test/0", 50)
    letters = {letter for pair in examples + queries for letter in shown(pair).items()}
    assert len(letters) == len(dict(letters)) == drift.LETTERS


@pytest.mark.slow
def test_it_is_right_where_the_neighbours_hold_the_querys_letters():
    model, sets, size = dllm_fast.load(drift.CHECKPOINT, "cpu", "float32"), 10, 6
    right = validate.placements(model, sets, size, steps=1, score="decoded")
    by_knowledge = {True: [], False: []}
    for number in range(sets):
        examples, queries = drift.example_set(f"validation/{number}", size)
        for (text, _), grades in zip(queries, right[number], strict=True):
            for p, grade in enumerate(grades):
                near = "".join(plain for plain, _ in examples[max(p - 1, 0) : p + 1])
                by_knowledge[set(text) <= set(near)].append(grade)
    assert fmean(by_knowledge[True]) > 0.9
    assert fmean(by_knowledge[False]) < 0.25
    assert right.max(2).mean() - right.mean((0, 1)).max() >= 0.15  # the Oracle's lead


@pytest.mark.slow
def test_its_training_starts_from_the_pocket_model(tmp_path, monkeypatch, request):
    monkeypatch.setattr(train, "DRIFT_DOCUMENTS", 1)
    request.addfinalizer(lambda: torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(False))
    train.main([str(tmp_path), "--drift", "--eager", "--stop-after=1"])
    start = load_file(ROOT / "dllm_fast/models/pocket/model.safetensors")
    ours = load_file(tmp_path / "constructed/model.safetensors")
    torch.testing.assert_close(ours, start, atol=1e-3, rtol=0.01, check_dtype=False)
