"""Routing as the model "dllm_fast" of lm-evaluation-harness. Importing this registers it.

`python -m dllm_fast.harness` is the `lm_eval` command with that model known.
"""

import atexit
import dataclasses
import difflib
import inspect
import json
import re
import warnings
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import dllm_fast
from dllm_fast import environment
from dllm_fast.checks import check_bool, check_choice, check_int
from dllm_fast.decoding.sampler import Length, Sampler
from dllm_fast.decoding.shapes import read_schema
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.driver import Program, stream
from dllm_fast.extras import load_if_function, require
from dllm_fast.models import tokens
from dllm_fast.models.model import Model
from dllm_fast.prompts.contexts import Contexts, pack_chat
from dllm_fast.prompts.wording import Wording, unescape
from dllm_fast.routing.continuations import multiple_choice, nearest_positions, windows
from dllm_fast.routing.distributed import gather
from dllm_fast.routing.likelihood import SAMPLES, Estimator, Likelihoods
from dllm_fast.routing.programs import Decoded, decode_each
from dllm_fast.routing.request import Request, check_forward
from dllm_fast.routing.results import choose
from dllm_fast.routing.settings import METHODS, NAMES, SAMPLER_NAMES, Settings, from_flat

require("lm_eval.models", "lm-eval")  # also registers the harness's own models

from lm_eval.api.model import LM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402
from tqdm import tqdm  # noqa: E402

__all__ = ["RoutedLM"]

# The harness words the prompt itself.
_SETTINGS = (NAMES | SAMPLER_NAMES) - {
    "sampler",
    "choices",
    "weigh",
    *(f.name for f in dataclasses.fields(Wording)),
}
# The arguments of the official scripts and their forks: those that are ours by another name, ...
_RENAMED = {
    "model_path": "pretrained",
    "mc_num": "samples",
    "weigh": "method",
    "cfg": "guidance",
    "cfg_scale": "guidance",
    "max_new_tokens": "gen_length",
    "diffusion_steps": "steps",
    "block_size": "block_length",
}
# ... and what stands for each of the others.
_INSTEAD = {
    "classifier_free_guidance": "write guidance=, with a value that is less by 1",
    **dict.fromkeys(("remasking", "alg"), "write order=confidence, margin, entropy or random"),
    **dict.fromkeys(("nll_type", "log_type"), "write method=bound, chain or confident"),
    **dict.fromkeys(("use_cache", "dual_cache"), "write cache=block, examples or nested"),
    **dict.fromkeys(("mask_id", "add_bos_token"), "drop it, since the checkpoint decides"),
    "max_prompt_len": "write max_length=, which counts the answer too",
    "lora_path": "write peft=",
    "logits_eos_inf": "write ban_eos=",
    "confidence_eos_eot_inf": "write defer_eos=",
}
_GENERATION = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k"}
_WINDOW = 2048  # tokens of a perplexity's row, for a model that states no length
_REPEAT = 2**64  # between the seeds of a request's repeats, so that they meet no other run's


@register_model("dllm_fast")
class RoutedLM(LM):
    """Answers each request from the most confident placement.

    It also takes the official scripts' names for its arguments, such as `mc_num` and `cfg`.

    Args:
        pretrained: A hub id, a folder or a `Model`.
        marker: The text that starts each example, and the query. Empty if they share none.
            A chat needs none.
        separator: The task's `fewshot_delimiter`.
        gen_length: By default the task's `max_gen_toks` or `max_new_tokens`, or else 256. Under
            "auto" the context leaves room for that many, and the answer may grow past them.
        device: As for `load`, but "cuda" and "cuda:0" mean the CPU where there is no GPU. Among
            several processes, each takes its own GPU.
        dtype: As for `load`.
        batch_size: Ignored: `token_budget` sets the batch.
        max_batch_size: Ignored.
        positions: The placements to consider: a number, a list, or text such as "0;-1". With -1
            the query stays last, which is Vanilla.
        token_budget: As for `route_many`.
        quantize: As for `load`.
        revision: As for `load`.
        base: As for `load`.
        peft: An adapter, for which `pretrained` is the base.
        method: How a likelihood is found, as for `log_likelihood`.
        samples: As for `log_likelihood`.
        is_check_greedy: False calls no continuation greedy, which saves a sampled bound some rows.
        max_length: Lowers the model's limit on a row, and sets the windows of a perplexity.
        trust_remote_code: Accepted, as the harness passes it on. No model's code is ever run.
        options: Fields of `Sampler`, and the settings of `route` but those that word a prompt.
            Without a `seed`, draws follow the harness's seed for torch. An `order` may also be a
            function's FILE.py:NAME, and a `schema` its file.

    >>> from types import SimpleNamespace
    >>> vanilla = RoutedLM("tests/fixtures/tiny-llada", positions=-1)
    >>> request = SimpleNamespace(args=("Question: 1 + 1?\\nAnswer:", {"max_new_tokens": 4}))
    >>> (answer,) = vanilla.generate_until([request], disable_tqdm=True)
    """

    def __init__(
        self,
        pretrained: str | Model | None = None,
        marker: str = "Question:",
        separator: str = "\n\n",
        gen_length: Length | None = None,
        device: str | None = None,
        dtype: str | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        *,
        positions: int | str | list[int] | None = None,
        token_budget: int | None = None,
        quantize: str | None = None,
        revision: str | None = None,
        base: str | None = None,
        peft: str | None = None,
        method: str | None = None,
        samples: int | None = None,
        is_check_greedy: bool = True,
        max_length: int | None = None,
        trust_remote_code: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        named = dict(pretrained=pretrained, gen_length=gen_length, method=method, samples=samples)
        options = _in_our_names({n: x for n, x in named.items() if x is not None} | options)
        if (pretrained := options.pop("pretrained", None)) is None:
            raise ValueError("give the model argument pretrained=, a hub id or a folder")
        if not (isinstance(marker, str) and isinstance(separator, str) and separator):
            raise ValueError(f"marker and separator must be text, got {marker!r}, {separator!r}")
        self.method, self.samples = options.pop("method", "bound"), options.pop("samples", SAMPLES)
        check_choice("method", self.method, METHODS)
        check_int("samples", self.samples, 1)
        check_bool("is_check_greedy", is_check_greedy)
        if max_length is not None:
            check_int("max_length", max_length, 1)
        if peft is not None:
            if base is not None or isinstance(pretrained, Model):
                raise ValueError("with peft=, pretrained= names the base: a hub id or a folder")
            pretrained, base = peft, pretrained
        self.gen_length, self.is_check_greedy = options.pop("gen_length", None), is_check_greedy
        if "order" in options:
            options["order"] = load_if_function("order", options["order"])
        if isinstance(options.get("schema"), str):
            options["schema"] = read_schema(options["schema"])
        self.options = from_flat(options)
        self.sampler = self.options.pop("sampler")
        self.marker, self.separator = unescape(marker), unescape(separator)
        self.positions, self.token_budget = _positions(positions), token_budget

        if environment.launched_with_others() and not dist.is_initialized():
            environment.join()
            atexit.register(dist.destroy_process_group)
        if environment.launched_with_others():
            self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        if not isinstance(pretrained, Model):
            pretrained = dllm_fast.load(
                str(pretrained),
                _device(device),
                dtype,
                quantize=quantize,
                revision=revision and str(revision),
                base=base and str(base),
            )
        self._window = max_length or pretrained.trained_length or pretrained.max_length or _WINDOW
        if max_length is not None:
            self._window = min(max_length, pretrained.max_length or max_length)
            pretrained = dataclasses.replace(pretrained, max_length=self._window)
        self.model, self._device = pretrained, torch.device(pretrained.device)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        contexts, seed, repeats = self._contexts, self._seed, Counter[str]()

        def ask(request: Any) -> Request:
            key = json.dumps(request.args, sort_keys=True, default=repr)
            repeats[key] += 1
            context, generation = request.args
            return self._request(contexts, context, generation, seed + _REPEAT * (repeats[key] - 1))

        answers = []
        jobs = decode_each(self.model, map(ask, requests), self.token_budget)
        shown = tqdm(requests, "Routing", disable=disable_tqdm or self.rank > 0)
        for request, job in zip(shown, jobs, strict=True):
            answers.append(self._answer(job))
            self.cache_hook.add_partial("generate_until", request.args, answers[-1])
        return answers

    def loglikelihood(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Each continuation's log-likelihood, and whether a greedy decode gives it.

        The placement that is surest among a question's continuations answers for all of them.
        """
        contexts, estimator, answers = self._contexts, self._estimator(self.is_check_greedy), {}
        questions = defaultdict[object, list[int]](list)
        for i, request in enumerate(requests):
            context, doc = request.args[0], getattr(request, "doc_id", None)
            # A document's choices may differ in their contexts. An empty one asks for a prior.
            questions[context if doc is None else (request.task_name, doc, not context)].append(i)
        programs = (
            multiple_choice([requests[i].args for i in own], contexts, self.positions, estimator)
            for own in questions.values()
        )
        jobs = stream(self.model, programs, Budget.of(self.model, self.token_budget))
        shown = tqdm(questions.values(), "Weighing", disable=disable_tqdm or self.rank > 0)
        for own, job in zip(shown, jobs, strict=True):
            for i, answer in zip(own, job.result(), strict=True):
                answers[i] = answer
                self.cache_hook.add_partial("loglikelihood", requests[i].args, answer)
        return [answers[i] for i in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """Each text's log-likelihood, in windows. The default method makes perplexity a bound."""
        estimator, totals = self._estimator(greedy=False), [0.0] * len(requests)
        owners: deque[tuple[int, bool]] = deque()  # of each window, and whether it is their last

        def programs() -> Iterator[Program[Likelihoods]]:
            for i, request in enumerate(tqdm(requests, disable=disable_tqdm or self.rank > 0)):
                ids = tokens.encode(self.model.tokenizer, request.args[0])
                own = [*windows(self.model, ids, self._window, estimator)]
                owners.extend((i, program is own[-1]) for program in own)
                yield from own

        for job in stream(self.model, programs(), Budget.of(self.model, self.token_budget)):
            i, last = owners.popleft()
            totals[i] += float(job.result().values[0])
            if last:
                self.cache_hook.add_partial("loglikelihood_rolling", requests[i].args, totals[i])
        return totals

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """The turns as JSON. The template is applied later, to each placement's order of them."""
        return pack_chat(chat_history)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise ValueError("dllm_fast uses the tokenizer's own chat template; give it no name")
        return self.model.tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        # It keys the harness's cache of contexts, and ours are the same for every tokenizer.
        return "dllm_fast"

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat(self.gather_object(torch.atleast_1d(tensor).cpu())).to(tensor.device)

    def gather_object(self, obj: Any, dst: int = 0) -> list[Any]:
        return gather(None, lambda: obj) if self.world_size > 1 else [obj]

    def barrier(self) -> None:
        self.gather_object(None)

    @property
    def _contexts(self) -> Contexts:
        return Contexts(self.model, self.marker, self.separator, self.positions == [-1])

    @property
    def _seed(self) -> int:
        return torch.initial_seed() if self.sampler.seed is None else self.sampler.seed

    def _estimator(self, greedy: bool) -> Estimator:
        given = self.sampler._given & {"guidance", "share_examples"}
        sampler = Sampler(seed=self._seed, **{name: getattr(self.sampler, name) for name in given})
        own = {n: x for n, x in self.options.items() if n in ("max_rows", "backend", "fast")}
        settings = Settings(gen_length=1, sampler=sampler, **own)
        check_forward(self.model, settings)
        return Estimator(self.method, settings, self.samples, greedy)

    def _request(
        self, contexts: Contexts, context: str, generation: dict[str, Any], seed: int
    ) -> Request:
        asked = normalize_gen_kwargs(generation)
        if ignored := sorted(asked.keys() - _GENERATION):
            warnings.warn(f"dllm_fast ignores the task's {', '.join(ignored)}", stacklevel=1)
        changes: dict[str, Any] = {"seed": seed}
        if asked["do_sample"]:
            changes |= {n: asked[n] for n in ("top_p", "top_k") if (asked.get(n) or 0) > 0}
            changes["temperature"] = asked.get("temperature", self.sampler.temperature or 1.0)
        settings = Settings(
            gen_length=asked["max_gen_toks"] if self.gen_length is None else self.gen_length,
            sampler=dataclasses.replace(self.sampler, **changes),
            positions=self.positions,
            **self.options,
        )
        stop = [text for text in asked["until"] if text]
        room = asked["max_gen_toks"] if settings.gen_length == "auto" else settings.gen_length
        prompt, outputs = contexts.prompt(context, stop, room)
        if self.positions and (left := len(prompt.examples)) < len(outputs):
            settings = dataclasses.replace(
                settings, positions=nearest_positions(self.positions, left)
            )
        return Request(self.model, prompt, settings, outputs=outputs)

    def _answer(self, job: Decoded) -> str:
        """Not the winner's `text`, which is stripped: a completion of code needs its indent."""
        if isinstance(job.outcome, Exception):
            raise job.outcome
        assert job.request is not None
        return job.request.ending.spelled(choose(job.outcome, job.request.settings).winner.tokens)


def _in_our_names(given: dict[str, Any]) -> dict[str, Any]:
    known = {*_SETTINGS, *inspect.signature(RoutedLM).parameters} - {"options"}
    ours: dict[str, Any] = {}
    for name, value in given.items():
        if (own := _RENAMED.get(name, name)) not in known:
            nearest = (f"did you mean {n}=?" for n in difflib.get_close_matches(name, known, 1))
            advice = _INSTEAD.get(name) or next(nearest, "see help(RoutedLM)")
            raise ValueError(f"unknown model argument {name!r}; {advice}")
        if ours.setdefault(own, value) != value:
            raise ValueError(f"{own} is given twice, as {ours[own]!r} and as {name}={value!r}")
    return ours


def _positions(given: object) -> list[int] | None:
    """The harness splits its arguments at commas, so a list comes as text."""
    if given is None:
        return None
    items = given if isinstance(given, list | tuple) else re.split(r"[;,\s]+", str(given).strip())
    if not items or not all(re.fullmatch(r"-?\d+", str(item)) for item in items):
        raise ValueError(f"positions must be whole numbers, such as -1 or 0;-1, got {given!r}")
    return [int(item) for item in items]


def _device(asked: str | None) -> str | None:
    """The command passes "cuda:0" when it is told nothing."""
    if asked not in (None, "cuda", "cuda:0"):
        return asked
    if not torch.cuda.is_available():
        return None  # the CPU, unless there is a GPU that torch can't use
    return environment.own_gpu() if environment.launched_with_others() else asked


if __name__ == "__main__":
    require("lm_eval.__main__", "lm-eval").cli_evaluate()
