"""A stream sends only what can't change, and as soon as it can't."""

import dataclasses
import itertools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from dllm_fast import Beam, Sampler, route
from dllm_fast.engine.core import complete
from dllm_fast.models.tokens import encode
from dllm_fast.routing.options import Options
from dllm_fast.routing.resolve import resolve
from dllm_fast.serving.replies import Choice
from tests.serving.running import CHAT, TEXT, serving, turns

INSTRUCTION = "Replace each letter as the examples do."
EXAMPLES = [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
MESSAGES = turns("BADCAFED", EXAMPLES, INSTRUCTION)


def writing(pocket, script):
    """A model that predicts `script(answer's start, length)`, the more surely the earlier."""

    def forward(ids, positions):
        length = positions.shape[1]
        rows = [(script(int(at[0]), length) + [0] * length)[:length] for at in positions]
        sureness = torch.linspace(12, 8, length)[:, None]
        return sureness * torch.nn.functional.one_hot(torch.tensor(rows), 385)

    return dataclasses.replace(pocket, forward=forward)


def shown(model, examples=(), continues=False, **settings):
    """Each text that could be sent, in order, and the final one."""
    request, texts = resolve(model, "?", examples, Options.read(**settings)), []
    choice = Choice(request, lambda: texts.append(choice.text), continues=continues)
    complete(model, choice.program(), choice.watch)
    return texts, choice.text


@pytest.fixture
def letters(pocket):
    """A token for each character, or for each of its bytes."""
    return lambda text: [i for c in text for i in pocket.tokenizer.encode(c)]


@pytest.mark.parametrize(
    ("written", "stop", "continues", "texts", "final"),
    [
        ("a€b", [], False, ["a", "a€", "a€b"], "a€b"),
        (" a b ", [], False, ["a", "a b"], "a b"),
        (" a b ", [], True, [" a", " a ", " a b", " a b "], " a b "),
        ("aENxENDb", ["END"], False, ["a", "aENx"], "aENx"),
        ("aEN", ["END"], False, ["a", "aEN"], "aEN"),
        ("xabcd", ["b", "abcd"], True, ["x"], "x"),
        ("xabce", ["b", "abcd"], True, ["x", "xa"], "xa"),
    ],
)
def test_no_part_of_a_character_or_a_stop_string_is_sent(
    pocket, letters, written, stop, continues, texts, final
):
    model = writing(pocket, lambda *_: letters(written))
    assert shown(model, continues=continues, gen_length=10, stop=stop) == (texts, final)


def test_only_what_the_placements_in_the_race_share_is_sent(pocket, letters):
    model = writing(pocket, lambda start, _: letters("abXXX" if start < 8 else "abcde"))
    shot = [("a long question", "its answer")]
    assert shown(model, shot, gen_length=8) == (["a", "ab"], "abcde")
    beam = shown(model, shot, gen_length=8, search=Beam(1, 0.5))
    assert beam == (["a", "ab", "abcd", "abcde"], "abcde")  # cut after four steps


def test_nothing_is_sent_of_a_length_that_may_be_given_up(pocket, letters):
    model = writing(pocket, lambda _, length: letters("x" * 5 if length == 5 else "abcdefg"))
    assert shown(model, [("?", "!")], gen_length="auto") == (["abcdefg"], "abcdefg")


def test_a_decode_that_starts_over_for_want_of_memory_sends_nothing_twice(pocket, letters):
    script, calls = letters("abcd"), itertools.count()

    def short_once(*_):
        if next(calls) == 3:
            raise MemoryError
        return script

    assert shown(writing(pocket, short_once), gen_length=6) == (["a", "ab", "abc", "abcd"], "abcd")


def test_an_unseeded_stream_draws_the_same_if_it_starts_over_and_the_next_one_differs(pocket):
    def short_once(*_):
        if next(calls) == 6:
            raise MemoryError
        return []

    model, calls = writing(pocket, short_once), itertools.count()
    hot = Sampler(temperature=50, order="left", ban_eos=True)
    (texts, first), (_, second) = (shown(model, gen_length=12, sampler=hot) for _ in range(2))
    assert all(map(first.startswith, texts))
    assert (len(texts) > 3, first != second) == (True, True)


def test_a_stream_goes_on_while_another_prompt_is_tokenized(pocket, letters):
    begun, done = threading.Event(), threading.Event()

    def slow(*_, **__):
        begun.set()
        return {"input_ids": [done.wait(10)]}

    model = writing(pocket, lambda *_: letters("ab"))
    choice = Choice(resolve(model, "?", (), Options.read(gen_length=3)), lambda: None)
    with ThreadPoolExecutor(1) as other:
        tokenizing = other.submit(encode, slow, "a long prompt")
        assert begun.wait(10)
        complete(model, choice.program(), choice.watch)
        done.set()
    assert (choice.text, tokenizing.result()) == ("ab", (True,))


def test_under_any_search_and_sampler_each_text_extends_the_last(pocket, letters):
    draw, streamed = random.Random(0), 0
    for _ in range(30):
        opening = draw.choices("ab \n€", k=3)

        def script(start, length, opening=opening, seed=draw.random()):  # noqa: B008
            own = random.Random(f"{seed} {start} {length}")
            return letters(opening + own.choices("ab \n€", k=own.randrange(6)))

        sampler = Sampler(
            order=draw.choice(["confidence", "random"]),
            threshold=draw.choice([None, 0.99]),
            stop_early=draw.random() < 0.5,
            seed=0,
        )
        texts, final = shown(
            writing(pocket, script),
            [("?", "!")] * draw.randrange(1, 3),
            continues=draw.random() < 0.5,
            gen_length=draw.choice([8, "auto"]),
            stop=draw.choice([[], ["ab"], ["b€", "a b€a"]]),
            search=draw.choice(["exhaustive", "best_first", "beam", "race"]),
            sampler=sampler,
            max_rows=draw.choice([None, 1]),
        )
        assert all(b.startswith(a) for a, b in itertools.pairwise([*texts, final]))
        streamed += bool(texts)
    assert streamed > 15


def test_text_arrives_while_the_rest_is_decoded(gated):
    model, gate = gated
    with serving("--order=left", model=model) as served, served.client() as client:
        stream = client.chat.completions.create(
            model="m", messages=MESSAGES, max_tokens=9, stream=True
        )
        deltas = []
        for _ in range(3):
            gate.release()
            deltas.append(next(stream).choices[0].delta.to_dict())
        assert deltas == [dict(role="assistant", content="F"), *({"content": c} for c in "DE")]
        gate.release(6)
        assert "".join(chunk.choices[0].delta.content for chunk in stream) == "ADCBE"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, dict(model="m:routed", messages=MESSAGES, search="best_first", stop="CB")),
        (CHAT, dict(model="m", messages=MESSAGES, n=2, temperature=2, seed=1, max_tokens=6)),
        (CHAT, dict(model="m", messages=MESSAGES, choices=["AB", "FDEADCBE"])),
        (TEXT, dict(model="m", prompt=["Q: 1+2\nA:", "Q: ABC\nA:"], max_tokens=5)),
    ],
)
def test_the_chunks_add_up_to_the_plain_reply(served, path, body):
    def text(choice):
        return (
            choice["text"]
            if path == TEXT
            else choice.get("delta", choice.get("message"))["content"]
        )

    _, plain = served.ask(path, body)
    usage = dict(stream=True, stream_options={"include_usage": True})
    _, (*chunks, last) = served.ask(path, body | usage)
    assert (last["choices"], last["usage"]) == ([], plain["usage"])
    assert all(chunk["usage"] is None for chunk in chunks)
    assert len({chunk["id"] for chunk in chunks}) == 1
    for wanted in plain["choices"]:
        own = [c for chunk in chunks for c in chunk["choices"] if c["index"] == wanted["index"]]
        assert "".join(map(text, own)) == text(wanted)
        assert all(text(choice) and not choice["finish_reason"] for choice in own[:-1])
        assert own[-1]["finish_reason"] == wanted["finish_reason"]
        assert own[-1].get("routing") == wanted.get("routing")


def test_when_diffusing_each_chunk_is_the_leaders_whole_text(gated, pocket):
    (model, gate), drafts = gated, []
    wording = dict(instruction=INSTRUCTION, chat=True)
    result = route(
        pocket, "BADCAFED", EXAMPLES, 4, on_pass=lambda _, x: drafts.append(x), **wording
    )
    with serving(model=model) as served, served.client() as client:
        stream = client.chat.completions.create(
            model="m:routed",
            messages=MESSAGES,
            max_tokens=4,
            stream=True,
            extra_body={"diffusing": True},
        )
        for draft in drafts[:4]:
            gate.release()
            assert next(stream).choices[0].delta.content == draft
        gate.release()
        assert [chunk.choices[0].delta.content for chunk in stream] == [result.text]
    assert drafts[0].count("░") == 3
