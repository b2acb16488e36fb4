import dataclasses
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dllm_fast
from dllm_fast import Model, Prompt, Router, Sampler, decode, route
from dllm_fast.decoding.schedule import commit_counts
from dllm_fast.decoding.scores import elect
from tests.scripted import EXAMPLES, fixed, saying, watched
from tests.support import small, text_of, tiny


def test_the_instruction_stays_first_and_the_closing_travels_with_the_query():
    wording = dict(template="<{input}|  {output}>", separator=";", instruction="Go")
    result = route(tiny(), "q", [("a", 1), {"input": 2.5, "output": "b"}], 2, **wording)
    assert [text_of(tiny(), p.input_ids) for p in result.placements] == [
        "Go;<q|__>;<a|  1>;<2.5|  b>",
        "Go;<a|  1>;<q|__>;<2.5|  b>",
        "Go;<a|  1>;<2.5|  b>;<q|__>",
    ]


def test_users_text_stays_text(family):
    model = tiny(family)
    hostile = "{output}{input}{0}" + model.tokenizer.decode([model.mask_id, *model.eos_ids])
    ids = decode(model, hostile, [(hostile, hostile)], gen_length=2, instruction=hostile).input_ids
    assert ids.count(model.mask_id) == 2
    assert not set(ids) & set(model.eos_ids)
    assert model.tokenizer.decode(ids).count(hostile) == 4


@pytest.mark.parametrize(
    ("template", "said", "answer"),
    [
        ("Q: {input}\nA: {output}", " a\n\nb\n\nQ: c", "a\n\nb"),
        ("{input} = {output}.", " a b. c", "a b"),
        ("{input} {output}", " a\n\nb", "a"),
    ],
)
def test_the_template_says_where_an_answer_ends(template, said, answer):
    ids = tiny().tokenizer.encode(said, add_special_tokens=False)
    assert route(saying(tiny(), ids), "q", gen_length=len(ids), template=template).text == answer


def test_all_placements_are_one_batch():
    model, passes = watched(tiny())
    result = route(model, "q", EXAMPLES, gen_length=3)
    assert [len(rows) for rows in passes] == [5] * 4
    assert result.forward_passes == 20


def test_zero_examples_are_one_placement():
    result = route(tiny(), "q", [], gen_length=3)
    assert result.placements == [decode(tiny(), "q", gen_length=3)]


@pytest.mark.parametrize("search", ["exhaustive", "best_first", "beam", "race"])
def test_a_tie_goes_to_the_later_placement(search):
    prompt = Prompt([1], [[2], [3], [4]])
    assert route(fixed(torch.eye(4)), prompt, gen_length=4, search=search).position == 3


def test_a_shortlist_leaves_the_others_unfinished_and_unscored():
    whole = route(tiny(), "q", EXAMPLES, 4)
    result = route(tiny(), "q", EXAMPLES, 4, positions=[-1, 0, 4])
    assert [p.finished for p in result.placements] == [True, False, False, False, True]
    assert (
        result.placements[2].average_confidence is result.placements[2].decoded_confidence is None
    )
    assert result.placements[4].tokens == whole.placements[4].tokens
    assert result.forward_passes == 10


def test_votes_sum_the_confidence_behind_each_answer():
    shortfalls = {0: 0.1, 1: 0.5, 2: 0.55, 3: 0.0}
    assert elect(shortfalls, {0: "a", 1: "b", 2: "b", 3: None}) == 1  # 0.95 against 0.9
    assert elect(shortfalls | {2: 0.65}, {0: "a", 1: "b", 2: "b", 3: None}) == 0
    assert elect(shortfalls, dict.fromkeys(shortfalls)) == 3


def test_a_vote_can_overrule_the_most_confident_placement():
    alone = route(tiny(), "q", EXAMPLES, 6)
    voted = route(tiny(), "q", EXAMPLES, 6, vote=lambda text: text == alone.text)
    others = [p for p in alone.placements if p.text != alone.text]
    assert voted.position == max(others, key=lambda p: p.average_confidence).position


@pytest.mark.parametrize(
    ("length", "steps", "counts"),
    [
        (256, 256, [0, *[1] * 254, 2]),
        (16, 5, [3, 3, 3, 3, 4]),
        (1024, 1024, [0, 0, *[1] * 1021, 3]),
    ],
)
def test_dreams_schedule(length, steps, counts):
    assert commit_counts("dream", length, steps, None) == counts


def test_dreams_schedule_rounds_as_torch_does():
    for length, steps in [(n, n) for n in range(1, 70)] + [(24, 512), (256, 64), (512, 512)]:
        time, masks, counts = torch.linspace(1, 1e-3, steps + 1), length, []
        for i in range(steps - 1):
            counts.append(int(masks * (1 - time[i + 1] / time[i])))
            masks -= counts[-1]
        assert commit_counts("dream", length, steps, None) == [*counts, masks]


def test_every_schedule_fills_each_block_exactly(family):
    for length in range(1, 26):
        for block in (1, 3, 8, 30):
            for steps in range(math.ceil(length / block), 30, 3):
                counts = commit_counts(family, length, steps, block)
                ends = set(torch.tensor(counts).cumsum(0).tolist())
                assert (len(counts), sum(counts)) == (steps, length)
                assert ends >= set(range(block, length, block))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(template="Q: {input}"), "{output}"),
        (dict(gen_length=0), "gen_length"),
        (dict(gen_length=10**9), "gen_length must be an integer from 1 to 4,096"),
        (dict(gen_length=4090), "exceed the model's 4,096 tokens"),
        (dict(query="x" * 10**7), "exceeds the model's 4,096 tokens"),
        (dict(query=None), "query must be text"),
        (dict(query="\ud800"), "not valid Unicode"),
        (dict(steps=0), "steps"),
        (dict(backend="tpu"), "unknown backend 'tpu'"),
        (dict(backend="triton"), "needs CUDA tensors"),
        (dict(search="greedy"), "unknown search 'greedy'"),
        (dict(score="best"), "unknown score 'best'"),
        (dict(positions=[5]), "with 4 examples"),
        (dict(positions=[]), "non-empty"),
        (dict(max_rows=0), "max_rows"),
        (dict(stop=""), "stop"),
        (dict(examples=["ab"]), "example 0"),
        (dict(examples={"a": "b"}), "list of"),
        (dict(sampler={"order": "margin"}), "Sampler"),
        (dict(vote=len, search="beam"), "exhaustive"),
        (dict(query=Prompt([1])), "takes no examples"),
        (dict(chat=True), "needs a chat template"),
        (dict(chat=True, separator=";"), "replaces template and separator"),
        (dict(model="GSAI-ML/LLaDA-8B-Base"), "load"),
    ],
)
def test_bad_arguments_are_named_before_any_pass(change, cause):
    model = dataclasses.replace(tiny(), forward=pytest.fail)
    with pytest.raises(ValueError, match=cause):
        route(**dict(model=model, query="q", examples=EXAMPLES, gen_length=4) | change)


def test_dream_warns_past_2048_tokens():
    with pytest.warns(UserWarning, match="2,048"):
        Router(tiny("dream"), Prompt([1] * 2045), gen_length=4)


@pytest.mark.parametrize("bad_pass", [0, 3])
@pytest.mark.parametrize("search", ["exhaustive", "best_first"])
@pytest.mark.parametrize(
    "sampler", [Sampler(), Sampler(threshold=1), Sampler(temperature=1, top_p=0.5)]
)
def test_nan_logits_are_an_error(bad_pass, search, sampler):
    passes = []

    def forward(ids, positions):
        logits = tiny().forward(ids, positions)
        logits[0, 1, 7] = math.nan if len(passes) == bad_pass else 0
        passes.append(ids)
        return logits

    with pytest.raises(ValueError, match="NaN"):
        route(
            Model(mask_id=405, forward=forward), Prompt([1]), [], 3, search=search, sampler=sampler
        )


def test_a_router_refuses_misuse_and_carries_on():
    model, prompt = tiny(), Prompt([1], [[2, 3]])
    router = Router(dataclasses.replace(model, forward=None, tokenizer=None), prompt, 3)
    with pytest.raises(ValueError, match="not done"):
        router.result()
    with pytest.raises(ValueError, match=r"must be \[2, 3\]"):
        router.advance(torch.zeros(2, 6, 448))
    while not router.done:
        router.advance(model.forward(router.input_ids, router.answer_positions))
    with pytest.raises(ValueError, match="is done"):
        router.advance(torch.zeros(2, 3, 448))
    wanted = route(model, prompt, gen_length=3)
    assert [p.tokens for p in router.result().placements] == [p.tokens for p in wanted.placements]


@pytest.mark.parametrize("kind", ["llada", "adapted"])
def test_two_threads_route_on_one_model(kind):
    model = tiny() if kind == "llada" else dllm_fast.adapt(small("bert"), tiny("dream").tokenizer)

    def work(n):
        sampler = Sampler(temperature=n % 2, seed=n)
        return route(model, "word " * n, EXAMPLES[: n % 4], 2 + n % 5, sampler=sampler)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(24))) == [work(n) for n in range(24)]


def test_a_vote_goes_by_name():
    texts = {9: "#### 1", 8: "so 2.0", 8.1: "#### 2"}  # each placement's, by how sure it is
    rows = {sure: tiny().tokenizer.encode(text) for sure, text in texts.items()}
    logits = torch.stack(
        [sure * torch.eye(448)[[*row, *[401] * 8][:8]] for sure, row in rows.items()]
    )
    model = dataclasses.replace(tiny(), forward=lambda *_: logits)
    winners = [route(model, "q", EXAMPLES[:2], 8, vote=v).text for v in (None, "text", "gsm8k")]
    assert winners == ["#### 1", "#### 1", "#### 2"]
    with pytest.raises(ValueError, match="unknown vote 'most'"):
        route(model, "q", vote="most")


def test_a_score_may_be_a_function():
    result = route(tiny(), "q", EXAMPLES, 6, score=lambda p: -p.trace.mean())
    assert result.winner == min(result.placements, key=lambda p: p.average_confidence)
    with pytest.raises(ValueError, match="must return a number"):
        route(tiny(), "q", EXAMPLES, 2, score=lambda p: math.nan)
    with pytest.raises(ValueError, match="must be 'exhaustive'"):
        route(tiny(), "q", EXAMPLES, 2, score=len, search="race")


@pytest.mark.parametrize("search", ["exhaustive", "best_first", "beam"])
def test_each_pass_is_reported_and_the_last_report_is_the_result(search):
    (model, passes), seen = watched(tiny()), []
    result = route(model, "q", EXAMPLES, 6, search=search, on_pass=lambda *a: seen.append(a))
    assert len(seen) == len(passes)
    assert seen[0][1].count("░") == 5
    assert seen[-1] == (result.position, result.text)


def test_a_result_says_why_its_text_ended():
    a, bang = tiny().tokenizer.convert_tokens_to_ids(["a", "!"])
    answers = [a, 401, bang], [a, bang, 401], [a, a, a]
    reasons = [route(saying(tiny(), x), "q", [], 3, stop="!").winner.finish_reason for x in answers]
    assert reasons == ["eos", "stop", "length"]


@pytest.mark.parametrize("vote", [None, lambda text: None])
def test_tiny_scores_keep_their_order(vote):
    options = dict(score=lambda p: [1e-30, 3e-20, 1e-40][p.position], vote=vote)
    assert route(tiny(), "q", EXAMPLES[:2], 2, **options).position == 1
    with pytest.raises(ValueError, match="none may be negative"):
        route(tiny(), "q", EXAMPLES[:2], 2, score=lambda p: -1, vote="text")


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (dict(query="7" * 200, gen_length=8), "shorten the query"),
        (dict(query="7" * 200, choices=["a", "b"]), "shorten the query"),
        (dict(query="7" * 10**5), "shorten the query"),
        (dict(instruction="7" * 200, gen_length=8), "shorten the instruction"),
        (dict(instruction="7" * 10**5), "shorten the instruction"),
        (dict(examples=[("7" * 200, "a")], gen_length=8), "drop examples"),
        (dict(examples=[("7" * 10**5, "a")]), "drop examples"),
        (dict(gen_length=200), "shorten gen_length"),
        (dict(query="7" * 80, gen_length=50), "shorten the query or shorten gen_length"),
        (dict(query="7" * 120, gen_length=150), "shorten gen_length and shorten the query"),
    ],
)
def test_a_row_that_is_too_long_gets_advice_that_would_make_it_fit(change, advice):
    model = dataclasses.replace(tiny(), max_length=100)
    with pytest.raises(ValueError, match=f"the model's 100 tokens; {advice}$"):
        route(model, **dict(query="q", examples=[("a", "b")]) | change)
