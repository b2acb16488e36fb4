"""Requests share the engine by tokens, whatever their sizes."""

import random

import pytest
import torch

from dllm_fast import Model, Prompt, Sampler, route
from dllm_fast.engine import core as core_module
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.core import EngineCore
from dllm_fast.engine.jobs import RequestGroup
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import routing
from dllm_fast.routing.resolve import resolve
from tests.support import tiny


class Counted:
    """A core with the default budget, and the first token and length of each call's rows."""

    def __init__(self, token_budget=None):
        self.calls, self.model = [], Model(mask_id=0, forward=self.forward)
        self.core = EngineCore(self.model, Budget.of(self.model, token_budget))

    def forward(self, ids, positions):
        self.calls.append([(int(row[0]), len(row)) for row in ids])
        return torch.ones(*positions.shape, 2)

    def add(self, name, length, steps, placements=1, jobs=1):
        """A request whose rows start with the token `name`."""
        query = [1] * (length - steps - placements)
        prompt, share = Prompt(query, [[1]] * (placements - 1), opening=[name]), RequestGroup()
        request = resolve(self.model, prompt, (), Options.read(gen_length=steps))
        return [self.core.add(routing(request), group=share) for _ in range(jobs)]

    def finish(self, jobs):
        """The tokens of each request that are computed until `jobs` are done."""
        self.calls.clear()
        while not all(job.done for job in jobs):
            self.core.step()
        tokens = {}
        for name, length in (row for call in self.calls for row in call):
            tokens[name] = tokens.get(name, 0) + length
        return tokens


@pytest.mark.parametrize("short", [dict(length=20), dict(length=200, placements=5)], ids=str)
@pytest.mark.parametrize(
    "large",
    [
        dict(length=4096, steps=64, placements=33),
        dict(length=400, steps=64, placements=17),
        dict(length=4096, steps=4000),
        dict(length=100, steps=64, jobs=1024),
        dict(length=4096, steps=64, placements=33, jobs=16),
    ],
    ids=str,
)
def test_a_short_request_waits_for_its_own_tokens_again_and_two_rows(large, short):
    engine = Counted()
    engine.add(2, **large)
    for _ in range(3):
        engine.core.step()
    tokens = engine.finish(engine.add(1, steps=12, **short))
    assert tokens.get(2, 0) <= max(tokens[1], 13 * 32) + 2 * large["length"]
    assert sum(tokens.values()) <= 3 * tokens[1] + 2 * large["length"]


def test_a_large_request_has_an_equal_share_under_a_flood_of_short_ones():
    engine = Counted()
    engine.add(2, 500, 64, placements=17)
    tokens = [engine.finish(engine.add(1, 100, 8)) for _ in range(6)]
    short, large = (sum(each.get(name, 0) for each in tokens) for name in (1, 2))
    assert short - 500 < large <= short


def test_many_large_requests_together_take_twice_a_short_ones_tokens_and_all_get_a_turn():
    engine, names = Counted(), range(2, 14)
    for name in names:
        engine.add(name, 600, 64)
    engine.core.step()  # their round is under way
    tokens = [engine.finish(engine.add(1, 100, 12)) for _ in range(8)]
    for each in tokens:
        assert sum(each.values()) <= 3 * each[1] + 600
    shares = [sum(each.get(name, 0) for each in tokens) for name in names]
    assert 0 < max(shares) - 600 <= min(shares)


def test_several_of_the_largest_requests_leave_room_for_a_short_one():
    engine = Counted()
    large = [job for name in range(2, 7) for job in engine.add(name, 4096, 64, placements=33)]
    engine.core.step()
    tokens = engine.finish(engine.add(1, 100, 4))
    assert max(tokens.values()) <= 4096
    assert not any(job.done for job in large)


def test_two_large_cached_requests_leave_room_for_a_short_one():
    def add(length, steps, shots):
        prompt = Prompt([1] * (length - steps - shots), [[2]] * shots)
        settings = Options.read(gen_length=steps, sampler=Sampler(cache="examples"))
        return core.add(
            routing(resolve(tiny(), prompt, (), settings)), group=RequestGroup(evicts=True)
        )

    core = EngineCore(tiny(), Budget(160, 160))
    large = [add(40, 30, shots=8) for _ in range(2)]
    core.step()
    short = add(8, 2, shots=0)
    for _ in range(3):
        core.step()
    assert [job.done for job in (short, *large)] == [True, False, False]


def test_like_requests_fill_a_pass_together_and_a_lone_one_is_cut_evenly():
    engine = Counted()
    engine.finish([job for name in range(32) for job in engine.add(name + 1, 100, 3)])
    assert list(map(len, engine.calls)) == [16] * 2 * 4
    engine.finish(engine.add(1, 300, 2, placements=17))
    assert list(map(len, engine.calls)) == [6, 6, 5] * 3


def test_the_jobs_of_one_request_hold_half_of_the_budget_between_them():
    engine = Counted(token_budget=400)
    jobs = engine.add(2, 50, 2, jobs=9)
    engine.core.step()
    assert (len(engine.core.running), len(engine.core.waiting)) == (4, 1)
    engine.core.abort(jobs.pop())  # which has not begun
    assert engine.finish(jobs) == {2: 8 * 3 * 50 - 200}
    assert engine.core.unfinished == 0


def test_shared_prompts_keep_a_quarter_of_the_budget_and_shut_nobody_out(monkeypatch):
    model, sampler = tiny(), Sampler(share_examples=True)
    monkeypatch.setattr(model.forward, "shared_prompts", type(model.forward.shared_prompts)())
    core, sizes = EngineCore(model, Budget(200, 200)), []

    def add(name, length, gen_length):
        prompt = Prompt([1] * length, [[name] * 20])
        settings = Options.read(gen_length=gen_length, sampler=sampler, positions=[-1])
        return core.add(routing(resolve(model, prompt, (), settings)))

    large = add(9, 50, 30)
    for name in range(10, 17):
        short = add(name, 2, 1)
        while not short.done:
            core.step()
            sizes.append(model.forward.shared_prompts.tokens)
    assert not large.done
    assert max(sizes) == 60  # what the rows leave, in whole sets


@pytest.mark.parametrize("one_request", [False, True])
def test_prefills_count_in_the_turns_and_in_the_size_of_a_pass(monkeypatch, one_request):
    model, tokens, group = tiny(), [], RequestGroup()
    core, packed = EngineCore(model, Budget(4000, 250)), type(model.forward).packed

    def counted(net, batch, *rest):
        tokens[-1] += batch.tokens.shape[1]
        return packed(net, batch, *rest)

    def add(prompt, sampler, group=None):
        settings = Options.read(gen_length=2, sampler=sampler, positions=[-1])
        return core.add(routing(resolve(model, prompt, (), settings)), group=group)

    def step():
        tokens.append(0)
        core.step()

    monkeypatch.setattr(type(model.forward), "packed", counted)
    for name in range(10, 22):  # each prefill has 100 tokens, with its stand-in
        add(
            Prompt([1], [[name] * 50]), Sampler(share_examples=True), group if one_request else None
        )
    short = add(Prompt([1] * 4), Sampler())
    while not short.done:
        step()
    assert sum(tokens) <= 3 * 6 + 103 * one_request
    while core.unfinished:
        step()
    assert max(tokens) <= 250 < 12 * 100 < sum(tokens)


def test_a_request_starts_a_few_of_its_jobs_in_one_step():
    engine = Counted()
    engine.add(2, 3, 2, jobs=1024)
    engine.core.step()
    assert len(engine.core.running) == 8


@pytest.mark.parametrize("pattern", ["a{40}[bc]", "[bc]a{40}"])
def test_walking_forced_bytes_takes_turns_and_stops_with_its_job(monkeypatch, pattern):
    def add(**settings):
        plan = resolve(tiny(), "q", (), Options.read(**settings))
        return core.add(routing(plan), watched.append)

    monkeypatch.setattr(core_module.EngineCore, "_has_time", lambda *_: False)
    core, watched = EngineCore(tiny(), Budget(400, 400)), []
    forced = dict(gen_length=44, regex=pattern)
    walking, leaving, short = add(**forced), add(**forced), add(gen_length=2)
    while not short.done:
        core.step()
    assert [job.scheduled_rows for job in core.running] == [[], []]  # both are still walking
    core.abort(leaving)
    while core.unfinished:
        core.step()
    wanted = route(tiny(), "q", **forced)
    assert walking.result().winner.tokens == wanted.winner.tokens
    assert watched.count(walking.work) == wanted.forward_passes  # a pause is no pass


def test_whoever_comes_and_goes_each_result_is_the_lone_routes():
    draw, model = random.Random(0), tiny()
    core, shares, asked = (
        EngineCore(model, Budget(240, 90)),
        [RequestGroup(evicts=True) for _ in "abc"],
        [],
    )
    for _ in range(14):
        prompt = Prompt([draw.randrange(400)] * draw.randint(1, 50), [[2] * 4] * draw.randrange(4))
        sampler = Sampler(
            cache=draw.choice([None, "nested"]), block_length=2, guidance=draw.randrange(2)
        )
        settings = dict(gen_length=3, sampler=sampler, search=draw.choice(["exhaustive", "beam"]))
        job = core.add(
            routing(resolve(model, prompt, (), Options.read(**settings))), group=draw.choice(shares)
        )
        asked.append((job, prompt, settings))
        core.step()
        if draw.random() < 0.25 and not (job := asked.pop(draw.randrange(len(asked)))[0]).done:
            core.abort(job)
    while core.unfinished:
        core.step()
    for job, prompt, settings in asked:
        wanted = route(model, prompt, **settings).placements
        assert [p.tokens for p in job.result().placements] == [p.tokens for p in wanted]
    assert [(share.tokens, share.waiting) for share in shares] == [(0, 0)] * 3
