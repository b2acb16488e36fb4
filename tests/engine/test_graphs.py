"""Graphs' buffers, with a stand-in for capture; and real graphs, where there is a GPU."""

import copy
import dataclasses
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from benchmarks.shapes import TOY, random_model, random_prompt
from dllm_fast import Sampler, route
from dllm_fast.models.forward import transformer
from dllm_fast.models.forward.graphs import Graphs
from tests.support import gpu_backends

SAMPLERS = [Sampler(), Sampler(cache="examples"), Sampler(cache="block", block_length=6)]


class StandIn:
    """Like a graph, it sees only the buffers that it was captured with, and reuses one pool."""

    def __init__(self):
        self.captures, self.replays, self.outputs = 0, 0, []

    def serves(self, device):
        return True

    def take_turn(self, device):
        pass

    def capture(self, work, device):
        output = torch.empty_like(work())
        self.captures += 1
        self.outputs.append(output)

        def replay():
            self.replays += 1
            for other in self.outputs:
                other.fill_(torch.nan)
            time.sleep(0.001)  # room for another thread to interfere
            output.copy_(work())

        return replay, output


def test_a_shape_is_captured_once_it_recurs_and_results_own_their_memory():
    recorder = StandIn()
    graphs = Graphs(recorder, after=2)
    results = [graphs.run("double", lambda x: 2 * x, [torch.full((3,), n + 0.0)]) for n in range(6)]
    assert [r.tolist() for r in results] == [[2 * n] * 3 for n in range(6)]
    assert (recorder.captures, recorder.replays) == (1, 4)


def test_the_pool_keeps_the_latest_graphs():
    recorder = StandIn()
    graphs, captures = Graphs(recorder, size=2, after=0), []
    for size in (1, 2, 1, 3, 1, 2):
        graphs.run(None, torch.neg, [torch.ones(size)])
        captures.append(recorder.captures)
    assert captures == [1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("fault", ["writes nothing", "differs"])
def test_a_replay_that_differs_is_an_error(fault):
    class Broken(StandIn):
        def capture(self, work, device):
            output = work()
            return lambda: fault == "differs" and output.copy_(work() * 1.01), output

    with pytest.raises(RuntimeError, match="replay differs"):
        Graphs(Broken(), after=0).run(None, torch.neg, [torch.ones(3)])


def tokens(result):
    return [placement.tokens for placement in result.placements]


@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: str(sampler.cache))
def test_two_threads_route_through_graphs_as_without(sampler, monkeypatch):
    monkeypatch.setattr(transformer, "compile_rowwise", lambda method: method)
    shape = dataclasses.replace(TOY, vocab=450)  # its own, so no other test gets these halves
    plain, recorder = random_model(shape, "cpu", torch.float32), StandIn()
    graphed = copy.deepcopy(plain)
    graphed.forward.compiled, graphed.forward.graphs = True, Graphs(recorder, size=3)

    def work(model, n):
        prompt = random_prompt(30 + n % 2, 12, 2)
        result = route(model, dataclasses.replace(prompt, query=[n]), [], 12, sampler=sampler)
        return tokens(result), result.placements[0].average_confidence

    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(work, [graphed] * 4, range(4)))
    assert found == [work(plain, n) for n in range(4)]
    assert recorder.replays > 4 * 6


@gpu_backends
@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: str(sampler.cache))
def test_real_graphs_change_no_token(name, sampler):
    graphed, plain = (random_model(TOY, "cuda", torch.bfloat16) for _ in range(2))
    plain.forward.graphs = None
    for length in (40, 41, 40):
        options = dict(gen_length=12, sampler=sampler, backend=name)
        first, second = (route(m, random_prompt(length, 12), **options) for m in (graphed, plain))
        assert tokens(first) == tokens(second)


def test_a_capture_that_runs_out_of_memory_leaves_the_plain_pass():
    class Full(StandIn):
        def capture(self, work, device):
            self.captures += 1
            raise torch.OutOfMemoryError

    graphs = Graphs(recorder := Full(), after=0)
    assert [graphs.run(None, torch.neg, [torch.ones(1)]).item() for _ in range(3)] == [-1] * 3
    assert recorder.captures == 1
