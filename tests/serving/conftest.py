import dataclasses
import threading

import pytest

import dllm_fast
from tests.serving.running import serving


@pytest.fixture(scope="package")
def pocket():
    return dllm_fast.load("pocket", "cpu")


@pytest.fixture(scope="package")
def served(pocket):
    with serving(model=pocket) as running:
        yield running


@pytest.fixture(scope="package")
def client(served):
    with served.client() as client:
        yield client


@pytest.fixture
def gated(pocket):
    """The pocket model, and a semaphore of which each pass takes one."""
    gate = threading.Semaphore(0)

    def forward(ids, positions):
        assert gate.acquire(timeout=60)
        return pocket.forward(ids, positions)

    yield dataclasses.replace(pocket, forward=forward), gate
    gate.release(10_000)
