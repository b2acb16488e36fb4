"""`RoutedLM`, which answers lm-evaluation-harness's requests with our engine."""

import atexit
import dataclasses
import inspect
import json
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

import dllm_fast
from dllm_fast import environment
from dllm_fast.checks import check_bool, check_choice, check_int
from dllm_fast.decoding.sampler import Length, Sampler, given_values
from dllm_fast.decoding.shapes import read_schema
from dllm_fast.engine.budget import Budget
from dllm_fast.engine.core import stream
from dllm_fast.engine.jobs import Program
from dllm_fast.extras import load_if_function, require
from dllm_fast.integrations.lm_eval.arguments import (
    in_our_names,
    naming_as_given,
    read_device,
    read_positions,
)
from dllm_fast.integrations.lm_eval.contexts import ContextParser, pack_chat
from dllm_fast.integrations.lm_eval.likelihoods import multiple_choice, nearest_positions, windows
from dllm_fast.models import tokens
from dllm_fast.models.model import Model
from dllm_fast.prompts.wording import unescape
from dllm_fast.routing.distributed import gather
from dllm_fast.routing.estimators import SAMPLES, Estimator, Likelihoods
from dllm_fast.routing.options import SCORING_SETTINGS, Options
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.programs import Decoded, decode_each
from dllm_fast.routing.query import TokenizedQuery
from dllm_fast.routing.resolve import check_forward, resolve
from dllm_fast.routing.results import choose
from dllm_fast.routing.settings import METHODS, from_flat

require("lm_eval.models", "lm-eval")  # also registers the harness's own models

from lm_eval.api.model import LM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs  # noqa: E402
from tqdm import tqdm  # noqa: E402

_GENERATION = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k"}
# We follow no other generation setting, so each must be None or have a value that changes nothing.
_NEUTRAL = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "repetition_penalty"), 1),
    **dict.fromkeys(("min_p", "min_new_tokens", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("use_cache", "skip_special_tokens"), True),
}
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
        max_length: Lowers the model's limit on a row, and sets the windows of a perplexity. Given
            this, a context that is too long loses its start. Otherwise that context is an error.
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
        self._given = {name: x for name, x in named.items() if x is not None} | options
        parameters = inspect.signature(RoutedLM).parameters.keys() - {"options"}
        options = in_our_names(self._given, parameters)
        if (pretrained := options.pop("pretrained", None)) is None:
            raise ValueError("give the model argument pretrained=, a hub id or a folder")
        if not (isinstance(marker, str) and isinstance(separator, str) and separator):
            raise ValueError(f"marker and separator must be text, got {marker!r}, {separator!r}")
        self.method, self.samples = options.pop("method", "bound"), options.pop("samples", SAMPLES)
        check_choice("method", self.method, METHODS)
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
        with naming_as_given(self._given):
            check_int("samples", self.samples, 1)
            self.options = from_flat(options)
        self.sampler = self.options.pop("sampler")
        self.positions, self.token_budget = read_positions(positions), token_budget

        if environment.launched_with_others():
            if not dist.is_initialized():
                environment.join()
                atexit.register(dist.destroy_process_group)
            self._rank, self._world_size = dist.get_rank(), dist.get_world_size()
        if not isinstance(pretrained, Model):
            pretrained = dllm_fast.load(
                str(pretrained),
                read_device(device),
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
        self._parser = ContextParser(
            self.model,
            unescape(marker),
            unescape(separator),
            last_only=self.positions == [-1],
            may_cut=max_length is not None,
        )

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        seed, repeats = self._seed, Counter[str]()

        def ask(request: Any) -> Plan:
            key = json.dumps(request.args, sort_keys=True, default=repr)
            repeats[key] += 1
            context, generation = request.args
            own_seed = seed + _REPEAT * (repeats[key] - 1)
            with naming_as_given(self._given):
                return self._plan(context, generation, own_seed)

        self._parser.check_found(requests)
        plans = [*map(ask, requests)]  # a request that can't be run fails now, and not hours in
        answers = []
        jobs = decode_each(self.model, plans, self.token_budget)
        shown = tqdm(requests, "Routing", disable=disable_tqdm or self.rank > 0)
        for request, job in zip(shown, jobs, strict=True):
            answers.append(self._answer(job))
            self.cache_hook.add_partial("generate_until", request.args, answers[-1])
        return answers

    def loglikelihood(
        self, requests: list[Any], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Return each continuation's log-likelihood, and whether a greedy decode gives it.

        The placement that is surest among a question's continuations answers for all of them.
        """
        self._parser.check_found(requests)
        answers = {}
        options, estimator = self._scoring(self.is_check_greedy)
        questions = defaultdict[object, list[int]](list)
        for i, request in enumerate(requests):
            context, doc = request.args[0], getattr(request, "doc_id", None)
            # A document's choices may differ in their contexts. An empty one asks for a prior.
            questions[context if doc is None else (request.task_name, doc, not context)].append(i)
        programs = (
            multiple_choice([requests[i].args for i in own], self._parser, options, estimator)
            for own in questions.values()
        )
        jobs = stream(self.model, programs, Budget.of(self.model, self.token_budget))
        shown = tqdm(questions.values(), "Scoring", disable=disable_tqdm or self.rank > 0)
        for own, job in zip(shown, jobs, strict=True):
            for i, answer in zip(own, job.result(), strict=True):
                answers[i] = answer
                self.cache_hook.add_partial("loglikelihood", requests[i].args, answer)
        return [answers[i] for i in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """Return each text's log-likelihood, found in windows. By default it is a lower bound."""
        _, estimator = self._scoring(greedy=False)
        totals = [0.0] * len(requests)
        owners: deque[tuple[int, bool]] = deque()  # each window's request, and whether it is last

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
        """Return the turns as JSON. The template is applied later, to each placement's order."""
        return pack_chat(chat_history)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise ValueError("dllm_fast uses the tokenizer's own chat template; give it no name")
        return self.model.tokenizer.chat_template if chat_template else None

    @property
    def tokenizer_name(self) -> str:
        # The harness keys its cache of contexts by this name. Ours don't depend on the tokenizer.
        return "dllm_fast"

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.cat(self.gather_object(torch.atleast_1d(tensor).cpu())).to(tensor.device)

    def gather_object(self, obj: Any, dst: int = 0) -> list[Any]:
        return gather(None, lambda: obj) if self.world_size > 1 else [obj]

    def barrier(self) -> None:
        self.gather_object(None)

    @property
    def _seed(self) -> int:
        return torch.initial_seed() if self.sampler.seed is None else self.sampler.seed

    def _scoring(self, greedy: bool) -> tuple[Options, Estimator]:
        """Return the options that apply to likelihoods, and their estimator."""
        given = {n: x for n, x in given_values(self.sampler).items() if n in SCORING_SETTINGS}
        given["seed"] = self._seed
        sampler = Sampler(**given)
        own = {n: x for n, x in self.options.items() if n in ("max_rows", "backend", "fast")}
        options = Options.read(gen_length=1, sampler=sampler, positions=self.positions, **own)
        check_forward(self.model, sampler)
        return options, Estimator.of(options, self.method, self.samples, greedy)

    def _plan(self, context: str, generation: dict[str, Any], seed: int) -> Plan:
        asked = normalize_gen_kwargs(generation)
        for name in sorted(asked.keys() - _GENERATION):
            if asked[name] not in (None, neutral := _NEUTRAL.get(name)):
                raise ValueError(
                    f"dllm_fast can't follow the task's {name}={asked[name]!r}; to run without it, "
                    f"pass --gen_kwargs {name}={neutral}"
                )
        changes: dict[str, Any] = {"seed": seed}
        if asked["do_sample"]:
            changes |= {n: asked[n] for n in ("top_p", "top_k") if (asked.get(n) or 0) > 0}
            changes["temperature"] = asked.get("temperature", self.sampler.temperature or 1.0)
        options = Options.read(
            gen_length=asked["max_gen_toks"] if self.gen_length is None else self.gen_length,
            sampler=dataclasses.replace(self.sampler, **changes),
            positions=self.positions,
            **self.options,
        )
        stop = [text for text in asked["until"] if text]
        room = asked["max_gen_toks"] if options.gen_length == "auto" else options.gen_length
        prompt, outputs = self._parser.prompt(context, stop, room)
        if self.positions and len(prompt.examples) < len(outputs):  # some were dropped
            nearest = nearest_positions(self.positions, len(prompt.examples))
            options = dataclasses.replace(options, positions=nearest)
        return resolve(self.model, TokenizedQuery(prompt, outputs=outputs), (), options)

    def _answer(self, job: Decoded) -> str:
        """Return the winner's text without stripping it, since completed code needs its indent."""
        if isinstance(job.outcome, Exception):
            raise job.outcome
        assert job.plan is not None
        return job.plan.ending.spelled(choose(job.outcome, job.plan).winner.tokens)
