"""Every benchmark: its name, its function, and its sizes on a GPU and as a toy.

A benchmark's function takes the device and yields `Figure`s. Its default arguments suit a CPU. It
is imported only in its own process, so that no benchmark needs another's packages.
"""

import dataclasses
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from benchmarks.figures import Figure


@dataclasses.dataclass(frozen=True)
class Benchmark:
    name: str
    about: str
    function: str  # as "module:function", within this package
    toy: Mapping[str, Any] | None  # the arguments that make it tiny; None if it has no toy size
    gpu: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # its arguments on a GPU
    flags: Sequence[str] = ()  # the command's flags that it takes, as arguments of the same name
    needs: Sequence[str] = ()  # optional packages, without which it is skipped
    device: Literal["cpu", "cuda"] | None = None  # the only device that it measures
    gpu_seconds: float | None = None  # its time limit on a GPU

    def measure(self, device: str, **options: Any) -> Iterator[Figure]:
        return pkgutil.resolve_name(f"benchmarks.{self.function}")(device, **options)


_LLADA_STEP = dict(logits=(5, 256, 126464))  # five placements of GSM8K's length
_TOY_STEP = dict(logits=(2, 4, 512))
_LLADA = dict(shape="llada-8b")
_TOY = dict(shape="toy", task="toy")
_TOY_TESTS = dict(selection=["-k", "ties and torch-cpu", "tests/ops/test_confidence.py"])


def _gpu_tests(name: str, about: str, seconds: float, *needs: str) -> Benchmark:
    return Benchmark(
        name,
        f"The tests of {about} that are marked `gpu`",
        f"gpu_tests:{name}",
        toy=_TOY_TESTS,
        needs=["pytest", "transformers", *needs],
        device="cuda",
        gpu_seconds=seconds,
    )


def _eight_bits(kind: str, seconds: float, *needs: str) -> Benchmark:
    return Benchmark(
        kind,
        f"Passes and `fast` in {kind}, against bfloat16",
        "passes.eight_bits:measure",
        toy=_TOY | dict(kind=kind),
        gpu=dict(kind=kind),
        flags=["shape"],
        needs=needs,
        device="cuda",
        gpu_seconds=seconds,
    )


_KERNELS = [
    Benchmark(
        "smoke",
        "Checks each backend against the reference",
        "kernels.step:smoke",
        toy={},
        gpu_seconds=50,
    ),
    Benchmark(
        "rivals",
        "The ops against eager torch and torch.compile",
        "kernels.rivals:measure",
        toy=_TOY_STEP,
        gpu=_LLADA_STEP,
        gpu_seconds=120,
    ),
    Benchmark(
        "bandwidth",
        "The greedy step and ops.sample against the memory bandwidth",
        "kernels.step:against_bandwidth",
        toy=_TOY_STEP | dict(block_logits=(2, 4, 512)),
        gpu=_LLADA_STEP,
        gpu_seconds=30,
    ),
    Benchmark(
        "sampling",
        "A step with a temperature, filters or guidance, against the greedy step",
        "kernels.step:against_greedy",
        toy=_TOY_STEP,
        gpu=_LLADA_STEP,
        gpu_seconds=60,
    ),
    Benchmark(
        "schedulers",
        "diffusers' schedulers against their fused copies",
        "kernels.schedulers:measure",
        toy=_TOY_STEP | dict(shape="toy"),
        gpu=_LLADA,
        flags=["shape"],
        needs=["diffusers"],
        gpu_seconds=90,
    ),
    Benchmark(
        "attention",
        "The CPU's attention kernel against torch's",
        "kernels.attention:measure",
        toy=dict(models=["Dream-7B"], keys=50, rounds=1, product_size=64),
        device="cpu",
    ),
    Benchmark(
        "launch",
        "What a GPU's step costs the host, and a small step's time in a CUDA graph",
        "kernels.launch:measure",
        toy=dict(bursts=1),
        needs=["triton"],
        gpu_seconds=45,
    ),
    Benchmark(
        "instructions",
        "The GPU scan's instructions for each logit, counted in its machine code",
        "kernels.instructions:measure",
        toy={},
        needs=["triton"],
        device="cpu",
    ),
    Benchmark(
        "sweep",
        "The Triton scan under each of its settings, for tuning",
        "kernels.step:sweep",
        toy=None,
        gpu=_LLADA_STEP,
        device="cuda",
        gpu_seconds=60,
    ),
]

_PASSES = [
    Benchmark(
        "exact-pass",
        "One exact pass at Qwen3-0.6B's shape, against transformers",
        "passes.exact:measure",
        toy=dict(shape="toy-qwen3", tokens=20, gen_length=4, rounds=1),
        needs=["transformers"],
        gpu_seconds=180,
    ),
    Benchmark(
        "profile",
        "A cached route against its arithmetic floor, and where its time goes",
        "passes.profile:measure",
        toy=dict(shape="toy", steps=4, product_size=64),
        flags=["shape"],
        device="cpu",
    ),
    Benchmark(
        "memory",
        "The weights' bytes, and a route's peak memory beside them",
        "passes.memory:measure",
        toy=_TOY,
        flags=["shape"],
        gpu_seconds=180,
    ),
    Benchmark(
        "onnx",
        "ModernBERT in w8a8 against ONNX Runtime's int8, in time",
        "passes.onnx_runtime:measure",
        toy=dict(tokens=20, queries=2, rounds=1),
        flags=["data", "runs"],
        needs=["onnx", "onnxruntime"],
        device="cpu",
    ),
    Benchmark(
        "replays",
        "Checks cached rows' logits, through CUDA graphs, against the plain model",
        "passes.replays:measure",
        toy=dict(shape="toy"),
        flags=["shape"],
        device="cuda",
        gpu_seconds=70,
    ),
    Benchmark(
        "packed",
        "Checks and times packed attention, on KV cache slots beyond 2^32 elements",
        "passes.packed:measure",
        toy=_TOY | dict(beyond=2**18),
        flags=["shape"],
        device="cuda",
        gpu_seconds=25,
    ),
    _eight_bits("fp8", 90),
    _eight_bits("w8a8", 150),
    _eight_bits("int8", 150, "torchao"),
]

_ROUTING = [
    Benchmark(
        "overhead",
        "Exact routing and `fast` against one static decode, also on your own --model",
        "routing.overhead:measure",
        toy=dict(model="pocket", task="cipher", queries=1, gen_length=2),
        gpu=_LLADA | dict(queries=3),
        flags=["model", "shape", "task", "task_file", "gen_length", "queries"],
        needs=["transformers"],
    ),
    Benchmark(
        "long-answer",
        "`fast` on an answer of 256 tokens, against one decode by Fast-dLLM's method",
        "routing.long_answer:measure",
        toy=_TOY,
        gpu=_LLADA,
        flags=["shape"],
        gpu_seconds=180,
    ),
    Benchmark(
        "engine",
        "Passes against their floors, the caches, 16 decodes at once, and how busy the GPU is",
        "routing.engine:measure",
        toy=_TOY,
        flags=["shape"],
        needs=["transformers"],
        device="cuda",
        gpu_seconds=135,
    ),
    Benchmark(
        "sharing",
        "Labelling with shared examples, against one exact placement",
        "routing.sharing:measure",
        toy=dict(model="pocket", shots=[1], queries=2),
        flags=["data", "model", "queries"],
    ),
    Benchmark(
        "many",
        "route_many against a loop over route, and against a padded batch",
        "routing.many:measure",
        toy=dict(queries=2, rounds=1, gen_length=1),
        flags=["queries"],
    ),
    Benchmark(
        "likelihood",
        "The likelihoods of four candidates, against the official method",
        "routing.likelihood:measure",
        toy=dict(shape="toy", tokens=40),
        gpu=_LLADA,
        flags=["shape"],
    ),
    Benchmark(
        "grammar",
        "The passes that a schema saves, and what it costs the host",
        "routing.grammar:measure",
        toy=dict(vocab=0, rounds=1),
        needs=["llguidance", "jsonschema"],
        device="cpu",
    ),
]

_SERVING = [
    Benchmark(
        "throughput",
        "The server's delay for one client, and its throughput for 32",
        "serving.load:throughput",
        toy=dict(queries=4, rounds=1, gen_length=2),
        needs=["fastapi"],
    ),
    Benchmark(
        "fairness",
        "A short request beside heavy ones, against its time alone",
        "serving.load:fairness",
        toy=dict(rounds=1, masks=2),
        needs=["fastapi"],
    ),
    Benchmark(
        "resident",
        "The server's resident memory over thousands of requests",
        "serving.load:resident",
        toy=dict(requests=20),
        needs=["fastapi"],
    ),
]

_ACCURACY = [
    Benchmark(
        "small-models",
        "Routing, scores, searches and shortcuts on the pocket and the constructed model",
        "accuracy.small_models:measure",
        toy=dict(tasks=["constructed"], queries=4, coverage=0.5),
        flags=["runs"],
        needs=["llguidance"],
    ),
    Benchmark(
        "real-weights",
        "Routing, `fast` and eight bits on ModernBERT-base",
        "accuracy.real_weights:measure",
        toy=dict(tasks={"words/antonym.json": 2}, sets=1),
        flags=["data", "runs"],
    ),
    Benchmark(
        "classifier",
        "Classifier against MiniLM's embeddings, in accuracy and calibration",
        "accuracy.classifier:accuracy",
        toy=dict(model="pocket", sizes=[16], tests=4, draws=2),
        flags=["data", "runs", "model"],
        needs=["sklearn"],
    ),
    Benchmark(
        "classifier-cost",
        "Classifier's time beside MiniLM's, and its growth with the pool",
        "accuracy.classifier_cost:measure",
        toy=dict(model="pocket", size=12, tests=4, rounds=1),
        flags=["data", "model"],
        needs=["sklearn"],
    ),
    Benchmark(
        "choices",
        "Two ways to weigh choices, on choices of several tokens",
        "accuracy.choices:measure",
        toy=dict(
            model="pocket",
            draws=dict.fromkeys(["sentiment", "banking77", "country-capital"], (1, 1)),
        ),
        flags=["data", "model"],
    ),
    Benchmark(
        "rounding",
        "How far eight bits move the predictions of SmolLM2's real weights",
        "accuracy.rounding:measure",
        toy=dict(tokens=16, rows=1, kinds=["w8a8"]),
        flags=["data"],
        needs=["torchao"],
        device="cpu",
    ),
    Benchmark(
        "schemas",
        "How many real JSON schemas are taken, and whether every `parsed` is valid",
        "accuracy.schemas:measure",
        toy=dict(length=4),
        flags=["data"],
        needs=["llguidance", "jsonschema"],
        device="cpu",
    ),
]

_GPU_TESTS = [
    _gpu_tests("conformance", "the ops", 240),
    _gpu_tests("decoding", "decoding and the engine", 420),
    _gpu_tests("models", "the pocket model and the families", 360, "msgspec"),
]

GROUPS = {
    "kernels": _KERNELS,
    "passes": _PASSES,
    "routing": _ROUTING,
    "serving": _SERVING,
    "accuracy": _ACCURACY,
    "gpu-tests": _GPU_TESTS,
}
BENCHMARKS = {benchmark.name: benchmark for group in GROUPS.values() for benchmark in group}
SETS = {
    # These need no network, weights or data.
    "headline": ["rivals", "exact-pass", "overhead", "long-answer"],
    # The most telling come first. Their limits leave 80 s of eight minutes to the build.
    "gpu-suite": ["smoke", "replays", "packed", "engine", "fp8", "bandwidth"],
}
