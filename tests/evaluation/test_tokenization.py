"""Answers that were stored when each piece of a prompt was tokenized alone."""

import pytest

import dllm_fast
from dllm_fast.evaluation import evaluate, read_run
from dllm_fast.formats.answers import AnswerFile
from tests.support import jsonl
from tests.tokenizers import model_of

PAIRS = [(f"snow {n}", "white") for n in range(4)]


def test_a_run_resumes_only_if_its_prompts_have_the_same_tokens(tmp_path, monkeypatch):
    def run(kind, limit):
        options = dict(data=PAIRS, shots=1, gen_length=1, limit=limit, out=tmp_path / kind)
        return evaluate(model_of(kind), "custom", **options)

    with monkeypatch.context() as earlier:
        earlier.setattr("dllm_fast.evaluation.runner.how_tokenized", lambda *_: {})
        for kind in ("byte-level", "gpt2"):
            run(kind, 1)
    assert len(run("byte-level", 2).records) == 2
    with pytest.raises(ValueError, match="its examples were tokenized one by one"):
        run("gpt2", 2)
    assert len(read_run(tmp_path / "gpt2").records) == 1
    assert [len(run("sentencepiece", limit).like()["examples"]) for limit in (1, 2)] == [1, 1]


def test_a_file_of_answers_is_not_resumed_with_other_tokens(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(dllm_fast, "load", lambda *_, **__: model_of("gpt2"), raising=False)
    queries = jsonl(tmp_path / "q.jsonl", [{"input": x} for x, _ in PAIRS])
    command = ["route", "--model=gpt2-like", "--gen-length=1", "--queries", queries]
    command += ["--out", tmp_path / "a.csv"]
    with monkeypatch.context() as earlier:
        earlier.setattr("dllm_fast.cli.queries.how_tokenized", lambda *_: {})
        earlier.setattr(AnswerFile, "_clear_unless_needed", lambda _: None)  # it was killed
        cli(*command)
    cli(*command, error="this command differs in its tokenization")
