"""The eight-bit benchmarks, at a toy size."""

import pytest
import torch

from benchmarks import quantized, quantized_accuracy, quantized_error, w8a8
from benchmarks.shapes import TOY, random_model
from tests.support import FIXTURES


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*gold answers")
def test_the_accuracy_of_answers(tmp_path):
    name = str(FIXTURES / "tiny-llada")
    exact, fp8 = quantized_accuracy.measure(name, tmp_path, 1, ["fp8"], steps=1).rows
    assert exact == ("float32", *["0.0% (100.0%)"] * 3)  # random weights answer nothing
    assert fp8[1:] != exact[1:]  # and rounding changes what they say


def test_the_error_of_predictions():
    table = quantized_error.measure(FIXTURES / "tiny-llada", "Question: 7 + 5? " * 30, 32, 2)
    assert all(causal != bidirectional for _, causal, bidirectional in table.rows)
    for column in (1, 2):
        int8, fp8, *both = (float(row[column].split()[0]) for row in table.rows)
        assert 0 < int8 < both[-1] <= both[0] < fp8


def test_the_times_of_a_cpu():
    assert all(seconds > 0 for seconds in quantized.cpu_pass(TOY, 40, rounds=1).values())
    found = w8a8.measure(random_model(TOY, "cpu", torch.float32, "w8a8"), 40, 4, rounds=1)
    shares = [value for name, value in found.items() if name.startswith("  in ")]
    assert min(shares) > 0
    assert sum(shares) == pytest.approx(1)
