"""`ServedModel` combines a request's body with the server's default settings into a `Plan`."""

import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dllm_fast.checks import SettingError
from dllm_fast.decoding.sampler import Length, Sampler, given_values
from dllm_fast.decoding.shapes import AnswerShape
from dllm_fast.models.model import Model
from dllm_fast.ops.step import MAX_LENGTH
from dllm_fast.prompts.markup import knows_tools
from dllm_fast.prompts.prompt import Example, Prompt
from dllm_fast.prompts.room import NoRoomForAnswer, PromptTooLong
from dllm_fast.prompts.sharing import shared_layout
from dllm_fast.routing.options import SCORING_SETTINGS, Options
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.resolve import check_forward, resolve
from dllm_fast.routing.settings import NAMES, SAMPLER_NAMES
from dllm_fast.serving.bodies import Body, Query, read_body
from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.fields import LIKELIHOODS, Api
from dllm_fast.serving.messages import Conversation
from dllm_fast.serving.prompting import AS_SENT, NO_WORDING, ChatBuilder, PromptBuilder, RawBuilder
from dllm_fast.serving.structure import ANY_OBJECT

MOST_PLACEMENTS = 33
MOST_WEIGHED = 2048  # tokens of the choices, over all placements
MOST_TRACED = 2**27  # confidences that one answer keeps until it ends
MOST_IDLE = 2**22  # confidences of steps that take no pass, which are all recorded in one turn

_IN_ORDER: dict[str, Any] = dict(positions=[-1], search="exhaustive", vote=None, score=None)
_ANSWER_FORMS = {"choices", "schema", "regex"}
_UNCONSTRAINED_ONLY = ("order", "ban_eos", "defer_eos")


class ServedModel:
    """A model as clients see it: under a plain name and a routed name, with default settings.

    `defaults` are arguments of `route`, and `examples` serve a request that brings no examples.
    """

    def __init__(
        self,
        model: Model,
        name: str,
        defaults: Mapping[str, Any],
        examples: Sequence[Example] = (),
    ) -> None:
        self.options = Options.read(**defaults)
        check_forward(model, self.options.sampler)
        self.model, self.name, self.routed_name = model, name, f"{name}:routed"
        self._knows_tools = knows_tools(model.tokenizer)
        self._defaults, self._examples = dict(defaults), examples
        if defaults.get("steps") == defaults.get("gen_length"):  # a step a token, at any length
            self._defaults.pop("steps", None)

    def is_routed(self, name: str) -> bool:
        """Return whether `name` is the routed name. Raise a 404 if it is neither of our names."""
        if name not in (self.name, self.routed_name):
            message = f"there is no model {name!r:.80}; use {self.name} or {self.routed_name}"
            raise ApiError(message, "model", 404, "model_not_found")
        return name == self.routed_name

    def continues(self, body: Body) -> bool:
        """Return whether the reply continues the client's own text."""
        if isinstance(chat := body.queries[0], Conversation):
            return bool(chat.prefill)
        return not self.is_routed(body.model)

    def plan(self, body: Body, query: Query) -> Plan:
        """Return the plan for one of the body's queries, or raise the client's `ApiError`."""
        with blaming_the_client(body):
            options = self._options(body)
            check_forward(self.model, options.sampler)
            plan = self._plan(body, self._builder(body, query, options))
        if body.logprobs is not None and plan.choices is None:
            name = body.logprobs_field
            raise ApiError(f"{name} gives log probabilities only of choices{LIKELIHOODS}", name)
        requester = body.requester
        if plan.sampler.share_examples and self._family(plan.prompt) in self._common_families:
            requester = dataclasses.replace(requester, salt=b"")
        return dataclasses.replace(plan, requester=requester)

    def _family(self, prompt: Prompt) -> bytes:
        """Return every token that goes into the prompt's shared examples."""
        row = prompt.row(0, 1, self.model.mask_id)
        return shared_layout(self.model, prompt, 0, row).prompts[0].family

    @functools.cached_property
    def _common_families(self) -> set[bytes]:
        """The shared examples of requests that bring only a query. They hold no client's text."""
        bare: list[tuple[Api, dict[str, str]]] = [
            ("responses", {"model": self.name, "input": "?"}),
            ("responses", {"model": self.routed_name, "input": "?"}),
            ("completions", {"model": self.routed_name, "prompt": "?"}),
        ]
        families = set()
        for api, fields in bare:
            body = read_body(json.dumps(fields).encode(), api)
            with contextlib.suppress(ApiError, ValueError):  # this server takes no such request
                query = self._builder(body, body.queries[0], self._options(body)).build()
                families.add(self._family(query.prompt))
        return families

    def _options(self, body: Body) -> Options:
        """Combine the request's settings with the defaults. The request's settings win."""
        own, flags = dict(body.settings), self._defaults
        if body.structure or "schema" in own:
            own["schema"] = self._schema(body)
        if own.keys() & _ANSWER_FORMS:  # the server's own schema, regex or choices give way
            flags = {name: x for name, x in flags.items() if name not in _ANSWER_FORMS}
            flags |= {} if "choices" in own else {"weigh": None}
        if body.ignore_eos or (body.api != "completions" and self.continues(body)):
            flags = flags | {"schema": None, "regex": None}
        values = flags | {name: value for name, value in own.items() if name in NAMES}
        values["sampler"] = sampler = self._sampler(own)
        if own.keys() & {"choices", "vote"}:
            values["search"] = own.get("search", "exhaustive")

        values["gen_length"] = length = self._length(body, sampler)
        if values.get("steps") and "steps" not in own and length != "auto":
            blocks = math.ceil(length / (sampler.block_length or length))
            values["steps"] = max(values["steps"], blocks)

        if "chat" not in own and own.keys() & AS_SENT:
            values["chat"] = False
        elif values.get("chat") is None and not values.keys() & AS_SENT:
            # Messages are a chat whatever the model. A prompt follows the model, as in `route`.
            has_template = bool(self.model.tokenizer.chat_template)
            values["chat"] = self.model.chat if body.api == "completions" else has_template

        fixed: dict[str, Any] = {}
        if not self.is_routed(body.model):
            fixed = _IN_ORDER | (NO_WORDING if body.api == "completions" else {})
        if name := min(own.keys() & fixed, default=None):
            raise ApiError(f"here {name} needs the model {self.routed_name}", name)
        return Options.read(**values | fixed)

    def _schema(self, body: Body) -> AnswerShape:
        """Return the reply's schema. Any object suits `json_object`, so it keeps a `--schema`."""
        flag, structure = self.options.shape, body.structure
        narrows = flag and isinstance(flag.given, dict) and flag.given.get("type") == "object"
        if flag and narrows and structure.format is ANY_OBJECT and not structure.tools:
            return flag
        return body.shape or body.shape_maker()()

    def _sampler(self, own: Mapping[str, Any]) -> Sampler:
        """Return the request's sampler, without the defaults that can't go with its own fields."""
        flags = given_values(self.options.sampler)
        if "choices" in own:
            flags = {name: value for name, value in flags.items() if name in SCORING_SETTINGS}
        if own.keys() & {"schema", "regex"}:
            flags = {name: x for name, x in flags.items() if name not in _UNCONSTRAINED_ONLY}
        if own.get("cache") == "block":
            flags.pop("share_examples", None)
        if own.get("share_examples") and flags.get("cache") == "block":
            flags["cache"] = "nested"
        return Sampler(**flags | {name: own[name] for name in own.keys() & SAMPLER_NAMES})

    def _fills_masks(self, body: Body, sampler: Sampler) -> bool:
        """Return whether the answer fills its masks, since it has no end to find or fills a gap."""
        return bool(body.ignore_eos or sampler.ban_eos or body.suffix or not self.model.eos_ids)

    def _length(self, body: Body, sampler: Sampler) -> Length:
        """Return the answer's length. `max_tokens` only caps it, unless it fills its masks."""
        length = body.settings.get("gen_length", self._defaults.get("gen_length", "auto"))
        cap, endless = body.max_tokens, body.ignore_eos or sampler.ban_eos
        if cap and self._fills_masks(body, sampler) and "gen_length" not in body.settings:
            if cap > MAX_LENGTH:
                message = f"here max_tokens is the number of masks, so at most {MAX_LENGTH:,}"
                raise ApiError(message, "max_tokens")
            return cap
        if length != "auto":
            return min(length, cap or length)
        return (cap or Options.gen_length) if endless else length

    def _builder(self, body: Body, query: Query, options: Options) -> PromptBuilder:
        model, routed = self.model, self.is_routed(body.model)
        if isinstance(query, Conversation):
            return self._chat_builder(body, query, options)
        text, ids = (query, None) if isinstance(query, str) else ("", query)
        if not routed:
            if options.choices and (body.suffix or ids is not None):
                raise ApiError("choices need the prompt as text, with no suffix", "choices")
            return RawBuilder(model, options, text, ids=ids, suffix=body.suffix)
        if ids is not None or body.suffix or not self._examples:
            raise ApiError(
                f"{self.routed_name} takes a prompt only as text, with no suffix, on a server that "
                f"has --examples to route it among; send a chat, or use {self.name}",
                "model",
            )
        return PromptBuilder(model, options, text, self._examples)

    def _chat_builder(self, body: Body, chat: Conversation, options: Options) -> ChatBuilder:
        in_order, structure = not self.is_routed(body.model), body.structure
        if not in_order and chat.query_index is None:
            message = f"{self.routed_name} routes the user's last message, and there is none"
            raise ApiError(message, body.query_field)
        changes: dict[str, Any] = {}
        # A tool's result means nothing away from its call, so it isn't routed.
        if not in_order and chat.with_tools and chat.with_tools[-1].role == "tool":
            in_order, changes = True, _IN_ORDER | {"score": options.score}
        native = self._knows_tools and options.chat and options.choices is None
        texts = [options.instruction, structure.instruction(listing=not native)]
        if not options.chat:  # there is no markup for a turn
            texts += [message.text for message in chat.other_turns]
        instruction = "\n\n".join(filter(None, texts))
        if changes or instruction != options.instruction:
            options = dataclasses.replace(options, instruction=instruction, **changes)
        examples = chat.examples or self._examples
        tools = structure.specifications() if native else None
        return ChatBuilder(
            self.model, options, chat.query, examples, chat=chat, in_order=in_order, tools=tools
        )

    def _plan(self, body: Body, builder: PromptBuilder) -> Plan:
        model, options = self.model, builder.options
        _check_placements(options, len(builder.examples), body)
        query = builder.build()
        fixed = isinstance(body.settings.get("gen_length"), int)
        in_full = fixed or self._fills_masks(body, options.sampler)
        if body.ignore_eos:  # nothing but the client's own stop strings ends the answer
            stop = query.prompt.stop if body.settings.get("stop") else ()
            query = query._replace(prompt=dataclasses.replace(query.prompt, end_ids=(), stop=stop))
            model = dataclasses.replace(model, eos_ids=())
            sampler = dataclasses.replace(options.sampler, ban_eos=False, defer_eos=False)
            options = dataclasses.replace(options, sampler=sampler)

        # Checking a client's turns against its grammar could take minutes, and would log them.
        capped = functools.partial(
            resolve, model, query, (), options, in_full=in_full, check_examples=False
        )
        plan = capped(cap=body.max_tokens)
        if plan.choices is not None:
            _check_choices(plan, own=bool(body.settings.keys() & {"choices", "weigh"}))
        if not plan.automatic:
            _check_trace_size(plan)
            return plan
        # An automatic length takes at most a step for each position, so its trace is a square.
        longest = math.isqrt(MOST_TRACED // len(plan.positions))
        return capped(cap=longest) if longest < plan.automatic.limit else plan


@contextlib.contextmanager
def blaming_the_client(body: Body) -> Iterator[None]:
    """Turn a `ValueError` into an `ApiError` that names the request's field."""
    try:
        yield
    except PromptTooLong as error:
        name = "gen_length" if "gen_length" in body.settings else "max_tokens"
        message = error.describe(name) if isinstance(error, NoRoomForAnswer) else str(error)
        raise ApiError(message, body.query_field, code="context_length_exceeded") from None
    except SettingError as error:
        raise ApiError(str(error), body.field_of(error.setting)) from None
    except ValueError as error:
        raise ApiError(str(error)) from None


def _check_placements(options: Options, shots: int, body: Body) -> None:
    if (placements := len(options.positions or range(shots + 1))) > MOST_PLACEMENTS:
        raise ApiError(
            f"a request may have {MOST_PLACEMENTS} placements, and this one has {placements}; "
            "send fewer turns, or choose among them with positions",
            "positions" if options.positions else body.query_field,
        )


def _check_choices(plan: Plan, own: bool) -> None:
    """Refuse an empty query, and too many tokens in choices that are the client's `own`."""
    assert plan.choice_tokens is not None
    if not plan.choice_tokens.asked:
        raise ApiError("the query is empty, so its choice would be a guess", "choices")
    tokens = sum(plan.choice_tokens.lengths)
    if own and tokens * len(plan.positions) > MOST_WEIGHED:
        raise ApiError(
            f"choices of {tokens:,} tokens in all, at {len(plan.positions)} placements, exceed "
            f"the {MOST_WEIGHED:,} that a request may weigh",
            "choices",
        )


def _check_trace_size(plan: Plan) -> None:
    """Refuse a trace that is too large. It has a value for each placement, step and position."""
    placements, length = len(plan.positions), plan.gen_length
    for count, kind, most in (
        (plan.steps, "steps", MOST_TRACED),
        (plan.steps - length, "spare steps", MOST_IDLE),
    ):
        if placements * count * length > most:
            raise ApiError(
                f"{placements} placements times {count:,} {kind} times {length:,} masks exceed the "
                f"{most:,} that an answer may have; lower one of them",
                "steps",
            )
