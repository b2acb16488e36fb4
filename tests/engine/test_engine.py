"""`Engine`: many users at once, each served as if alone."""

import concurrent.futures
import contextlib
import copy
import dataclasses
import functools
import gc
import itertools
import os
import signal
import sys
import threading
import weakref

import pytest
import torch

from dllm_fast import Beam, Engine, Prompt, Sampler, route, route_many
from dllm_fast.decoding.history import NoSoftmax
from dllm_fast.decoding.token_pool import TokenPool
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.core import EngineCore
from dllm_fast.engine.model_runner import ModelRunner
from dllm_fast.engine.thread import EngineThread
from dllm_fast.models.forward.kv_cache import KVCache
from dllm_fast.models.tokens import encode
from dllm_fast.routing.options import Options
from dllm_fast.routing.programs import routing
from dllm_fast.routing.resolve import resolve
from tests.scripted import EXAMPLES, fixed, watched
from tests.support import tiny

WAIT = 60  # seconds, so that a hang fails
CACHED = Sampler(cache="nested", block_length=3)
REQUESTS = [
    dict(query="3 + 4", examples=EXAMPLES, gen_length=9),
    dict(query="dog", examples=EXAMPLES[:2], gen_length=7, sampler=CACHED, search="beam"),
    dict(query="a", gen_length=12, steps=5, sampler=Sampler(temperature=1, seed=4, guidance=1)),
    dict(query="a", gen_length=12, sampler=Sampler(temperature=1, seed=5, guidance=1)),
    dict(
        query="b c",
        examples=EXAMPLES[1:],
        gen_length=6,
        sampler=CACHED,
        search="best_first",
        max_rows=2,
    ),
    dict(
        query="7",
        examples=EXAMPLES[:1],
        gen_length=8,
        sampler=Sampler(threshold=0.5, cache="examples"),
    ),
    dict(query="up", examples=EXAMPLES[:2], choices=["yes", "sci/tech"]),
]


def assert_as_alone(result, model, **request):
    assert_same(result, route(model, **request))


@functools.cache
def routed_alone(family, request):
    return route(tiny(family), **REQUESTS[request])


def assert_same(result, alone):
    assert (result.position, result.text) == (alone.position, alone.text)
    for a, b in zip(result.placements, alone.placements, strict=True):
        assert (a.tokens, a.unmask_step, a.forward_passes) == (
            b.tokens,
            b.unmask_step,
            b.forward_passes,
        )
        assert a.scores == pytest.approx(b.scores, abs=1e-4)


class Gate:
    """An `on_pass` that holds the engine in its first call, until the block ends."""

    def __init__(self):
        self.reached, self.opened, self.calls = threading.Event(), threading.Event(), 0

    def __call__(self, *_):
        self.calls += 1
        self.reached.set()
        assert self.opened.wait(WAIT)

    def __enter__(self):
        assert self.reached.wait(WAIT)

    def __exit__(self, *_):
        self.opened.set()


def add(core, length, gen_length, shots=0, model=None, **settings):
    prompt = Prompt([1] * (length - gen_length - shots), [[2]] * shots)
    return core.add(
        routing(
            resolve(model or tiny(), prompt, (), Options.read(gen_length=gen_length, **settings))
        )
    )


@pytest.mark.parametrize("token_budget", [None, 300])
def test_each_result_equals_the_lone_routes(family, token_budget):
    model = tiny(family)
    with Engine(model, token_budget) as engine, concurrent.futures.ThreadPoolExecutor(3) as users:
        futures = list(users.map(lambda request: engine.submit(**request), REQUESTS * 2))
    assert all(future.done() for future in futures)
    for i, future in enumerate(futures):
        assert_same(future.result(), routed_alone(family, i % len(REQUESTS)))


@pytest.mark.parametrize("sampler", [Sampler(), CACHED], ids=["exact", "cached"])
def test_a_short_request_joins_at_the_next_pass_and_ends_first(sampler):
    gate, seen = Gate(), []
    with Engine(tiny()) as engine:
        long = engine.submit(Prompt([1] * 500, [[2]] * 4), [], 9, sampler=sampler, on_pass=gate)
        with gate:
            short = engine.submit(
                "q", [], 2, sampler=sampler, on_pass=lambda *_: seen.append(gate.calls)
            )
    assert len(seen) == 3
    assert seen[-1] <= 3
    assert short.result().winner.finished
    assert long.result().winner.finished


@pytest.mark.parametrize("sampler", [Sampler(), CACHED], ids=["exact", "cached"])
def test_short_requests_pass_a_large_one_only_while_its_elders_run(sampler):
    core = EngineCore(tiny(), Budget(100, 100))
    elder, large = add(core, 30, 12, sampler=sampler), add(core, 150, 3, sampler=sampler)
    shorts = []
    for turn in range(25):  # there is always a short one under way
        shorts.append(add(core, 10, 3, sampler=sampler))
        core.step()
        if turn == 5:
            assert (shorts[0].done, elder.done, large.done) == (True, False, False)
    assert large.result().winner.finished


def test_cancelling_frees_the_rows_by_the_next_pass():
    (model, passes), gate = watched(tiny()), Gate()
    with Engine(model, token_budget=40) as engine:
        running = engine.submit(Prompt([1] * 10), [], 30, on_pass=gate)
        with gate:
            queued, other = (engine.submit(Prompt([n] * 10), [], 2) for n in (2, 3))
            assert running.cancel()
            assert queued.cancel()
        assert not concurrent.futures.wait([running, queued, other], WAIT).not_done
        assert not other.cancel()
    assert [rows[0][0] for rows in passes] == [1, 3, 3, 3]


def test_a_dropped_placement_gives_its_range_to_another_request():
    core = EngineCore(tiny(), Budget(100, 100))
    beam = add(core, 20, 12, shots=4, sampler=CACHED, search=Beam(keep=1, after=0.25))
    waiting = add(core, 70, 3, sampler=CACHED)
    while waiting not in core.running:
        core.step()
    assert (beam.rows, beam.done) == (1, False)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        (dict(gen_length=0), ValueError, "gen_length"),
        (dict(query=Prompt([999])), ValueError, "token id 999"),
        (dict(on_pass="yes"), ValueError, "on_pass must be a function"),
        (
            dict(serach="beam"),
            TypeError,
            r"Engine.submit\(\) takes no 'serach'; did you mean 'search'",
        ),
    ],
)
def test_a_bad_argument_raises_in_submit(change, error, cause):
    with Engine(tiny()) as engine, pytest.raises(error, match=cause):
        engine.submit(**dict(query="q", gen_length=2) | change)


def test_a_failure_is_its_own_requests_alone():
    def forward(ids, positions):
        if (ids[:, 0] == 9).any():
            raise RuntimeError("no nines")
        return tiny().forward(ids, positions) * torch.where(ids[:, :1, None] == 8, torch.nan, 1)

    model, gate = dataclasses.replace(tiny(), forward=forward), Gate()
    faults = [
        (RuntimeError, dict(query=Prompt([9]))),
        (NoSoftmax, dict(query=Prompt([8]))),
        (ZeroDivisionError, dict(on_pass=lambda *_: 1 / 0)),
        (SystemExit, dict(progress=sys.exit)),
        (KeyError, dict(score=lambda _: {}[0])),
    ]
    with Engine(model) as engine:
        first = engine.submit(Prompt([1]), [], 4, on_pass=gate)
        with gate:
            first.add_done_callback(sys.exit)
            bad = [engine.submit(**dict(query=Prompt([2]), gen_length=4) | x) for _, x in faults]
            last = engine.submit(Prompt([3]), [], 4)
    assert [type(future.exception(0)) for future in bad] == [kind for kind, _ in faults]
    for future, token in ((first, 1), (last, 3)):
        assert_as_alone(future.result(0), model, query=Prompt([token]), gen_length=4)


def test_a_lost_device_fails_every_request_and_hangs_none():
    def forward(ids, positions):
        raise torch.AcceleratorError("an illegal memory access")

    with Engine(dataclasses.replace(tiny(), forward=forward), token_budget=1) as engine:
        futures = [engine.submit("q", [], 2) for _ in range(3)]
    assert all("illegal memory" in str(future.exception(0)) for future in futures)
    with pytest.raises(RuntimeError, match="closed"):
        engine.submit("q", [], 2)


@pytest.mark.parametrize("where", ["forward", "readback"])
def test_a_lost_device_is_not_tried_again_and_fails_those_that_wait(where, monkeypatch):
    def lost(*_):
        calls.append(1)
        raise torch.AcceleratorError("an illegal memory access")

    def program():
        assert entered.wait(WAIT)
        yield from routing(resolve(model, Prompt([1]), (), Options.read(gen_length=1)))

    model, calls, entered = fixed(torch.eye(2)[1:]), [], threading.Event()
    monkeypatch.setattr(
        *((ModelRunner, "run") if where == "forward" else (TokenPool, "read")), lost
    )
    worker = EngineThread(model, Budget(4, 4))
    with worker._lock:  # so that it finds them all at once
        futures = [worker.submit(program()) for _ in range(4)]
    entered.set()
    worker.close(cancel=False)
    assert {future.exception(0) for future in futures} == {worker.lost.result(0)}
    assert len(calls) == 1


def test_threads_that_submit_at_once_take_turns_at_the_tokenizer():
    together, met = threading.Barrier(2), []

    def tokenizer(*_, **__):
        with contextlib.suppress(threading.BrokenBarrierError):
            met.append(together.wait(0.1))
        return {"input_ids": []}

    with concurrent.futures.ThreadPoolExecutor(2) as users:
        assert list(users.map(encode, [tokenizer] * 2, "ab")) == [(), ()]
    assert not met


def test_a_device_that_is_only_out_of_memory_is_not_lost():
    def forward(ids, positions):
        if len(ids) > 1:
            raise torch.AcceleratorError("CUDA error: out of memory")
        return tiny().forward(ids, positions)

    model = dataclasses.replace(tiny(), forward=forward)
    assert_as_alone(route(model, **REQUESTS[0]), tiny(), **REQUESTS[0])


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def test_under_constant_load_no_result_is_kept(no_collector):
    core, jobs = EngineCore(tiny(), Budget(10, 10)), []
    for _ in range(8):  # each waits for the one before
        jobs.append(weakref.ref(add(core, 10, 1)))
        while core.waiting:
            core.step()
    core.take_ended()
    assert [job() is None for job in jobs] == [True] * 7 + [False]


def test_a_model_that_has_routed_is_freed_as_soon_as_it_is_dropped(no_collector):
    model = dataclasses.replace(tiny(), forward=copy.copy(tiny().forward))
    net, result = weakref.ref(model.forward), route(model, **REQUESTS[1])
    del model
    assert (net(), result.winner.finished) == (None, True)


def test_a_budget_far_beyond_memory_still_caches():
    (result,) = route_many(tiny(), ["q"], gen_length=3, sampler=CACHED, token_budget=sys.maxsize)
    assert_as_alone(result, tiny(), query="q", gen_length=3, sampler=CACHED)


def test_ctrl_c_just_after_an_allocation_leaves_the_next_call_its_room(monkeypatch):
    def interrupted(*arguments):
        lease(*arguments)
        raise KeyboardInterrupt

    lease, net = KVCache.allocate, tiny().forward
    monkeypatch.setattr(net, "idle_kv_caches", [])
    monkeypatch.setattr(KVCache, "allocate", interrupted)
    with pytest.raises(KeyboardInterrupt):
        route(tiny(), "q", gen_length=3, sampler=CACHED)
    (kv_cache,) = net.idle_kv_caches
    assert lease(kv_cache, 1, kv_cache.capacity) == [kv_cache.scratch]


@pytest.mark.parametrize("when", ["in the block", "while leaving it"])
def test_ctrl_c_cancels_what_was_submitted(when):
    futures, passes = [], itertools.count()

    def interrupt(*_):
        if next(passes) == 20:
            os.kill(os.getpid(), signal.SIGINT)

    def work():
        with Engine(tiny(), token_budget=1) as engine:
            futures.extend(engine.submit("q", [], 400, on_pass=interrupt) for _ in range(3))
            if when == "in the block":
                futures[-1].result(WAIT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            work()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert futures[-1].cancelled()
    assert not concurrent.futures.wait(futures, 0).not_done


def test_a_budget_that_shrank_recovers_under_load():
    sizes, room = [], 2

    def forward(ids, positions):
        if len(ids) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        sizes.append(len(ids))
        return torch.ones(*positions.shape, 3)

    model = dataclasses.replace(tiny(), forward=forward)
    core = EngineCore(model, Budget(10**4, 10**4))
    jobs = [add(core, 100, 90, model=model) for _ in range(8)]
    core.step()
    assert sizes == [2] * 4
    room = 8
    for _ in range(40):
        core.step()
    assert sizes[-1] == 8
    assert not any(job.done for job in jobs)


def test_each_time_that_the_budget_grew_too_soon_the_wait_doubles():
    budget, waits = Budget(64, 64), []
    for _ in range(9):
        budget.lower(per_pass=64)
        waits.append(0)
        while budget.lowered:
            budget.note_pass()
            waits[-1] += 1
    assert waits == [16, 32, 64, 128, 256, 512, 1024, 1024, 1024]


def test_an_idle_engine_has_its_whole_budget_again():
    def forward(ids, positions):
        if len(ids) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        sizes.append(len(ids))
        return torch.ones(*positions.shape, 3)

    sizes, room, prompt = [], 1, Prompt([1], [[2]] * 3)
    with Engine(dataclasses.replace(tiny(), forward=forward)) as engine:
        engine.submit(prompt, [], 1).result(WAIT)
        room = 4
        engine.submit(prompt, [], 1).result(WAIT)
    assert sizes == [1] * 8 + [4] * 2


def test_a_kv_cache_that_shrank_grows_again(monkeypatch):
    net, sizes, room = tiny().forward, [], 60
    new_kv_cache = net.new_kv_cache

    def cramped(capacity):
        if capacity > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        sizes.append(capacity)
        return new_kv_cache(capacity)

    monkeypatch.setattr(net, "idle_kv_caches", [])
    monkeypatch.setattr(net, "new_kv_cache", cramped)
    core = EngineCore(tiny(), Budget(200, 200))
    jobs = [add(core, 20, 6, sampler=CACHED) for _ in range(40)]
    core.step()
    room = 200
    while not all(job.done for job in jobs):
        core.step()
    assert (sizes[0], sizes[-1]) == (50, 200)
    assert len({tuple(job.result().winner.tokens) for job in jobs}) == 1


def test_exact_rows_stay_out_of_the_caches_when_the_budget_outgrows_the_kv_cache():
    core, model = EngineCore(tiny("dream"), Budget(400, 400)), tiny("dream")
    core.budget.lower(tokens=60)
    cached = add(core, 30, 12, model=model, sampler=CACHED)
    core.step()
    core.budget.restore()
    exact = [add(core, 25, 4, model=model) for _ in range(8)]
    while not cached.done:
        core.step()
    assert_as_alone(cached.result(), model, query=Prompt([1] * 18), gen_length=12, sampler=CACHED)
    assert_as_alone(exact[-1].result(), model, query=Prompt([1] * 21), gen_length=4)
