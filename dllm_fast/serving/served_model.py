"""The served model: its two names, its default settings, and a request's body as a `Plan`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from dllm_fast.checks import SettingError
from dllm_fast.decoding.sampler import Length, Sampler, given_values
from dllm_fast.decoding.shapes import SchemaLike
from dllm_fast.models.model import Model
from dllm_fast.ops.step import MAX_LENGTH
from dllm_fast.prompts.prompt import Example, PromptTooLong, read_examples
from dllm_fast.routing.options import SCORING_SETTINGS, Options
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.query import TokenizedQuery, tokenize
from dllm_fast.routing.resolve import NoRoomForAnswer, check_forward, resolve
from dllm_fast.routing.settings import NAMES, SAMPLER_NAMES
from dllm_fast.serving.bodies import Body, Query
from dllm_fast.serving.errors import ApiError
from dllm_fast.serving.messages import Conversation
from dllm_fast.serving.prompting import AS_SENT, NO_WORDING, Asked, Chatted, RawPrompt
from dllm_fast.serving.structure import ANY_OBJECT, Structure
from dllm_fast.serving.templating import knows_tools

MOST_PLACEMENTS = 33
MOST_WEIGHED = 2048  # tokens of the choices, over all placements
MOST_TRACED = 2**27  # confidences that one answer keeps until it ends
MOST_IDLE = 2**22  # of those, in steps that take no pass, and so are all made in one turn

_IN_ORDER: dict[str, Any] = dict(positions=[-1], search="exhaustive", vote=None, score=None)
_WHAT_AN_ANSWER_IS = {"choices", "schema", "regex"}
_NOT_FROM_THE_LEFT = ("order", "ban_eos", "defer_eos")


class ServedModel:
    """`defaults` are arguments of `route`, and `examples` serve a request that brings none."""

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
        if name not in (self.name, self.routed_name):
            message = f"there is no model {name!r:.80}; use {self.name} or {self.routed_name}"
            raise ApiError(message, "model", 404, "model_not_found")
        return name == self.routed_name

    def continues(self, body: Body) -> bool:
        """Whether the reply goes on from the client's own text."""
        if isinstance(chat := body.queries[0], Conversation):
            return bool(chat.prefill)
        return not self.is_routed(body.model)

    def plan(self, body: Body, query: Query) -> Plan:
        """Return the plan for one of the body's queries, or raise the client's `ApiError`."""
        try:
            options = self._options(body)
            check_forward(self.model, options.sampler)
            return self._plan(body, self._asked(body, query, options))
        except PromptTooLong as error:
            name = "gen_length" if "gen_length" in body.settings else "max_tokens"
            message = error.describe(name) if isinstance(error, NoRoomForAnswer) else str(error)
            raise ApiError(message, body.asked_in, code="context_length_exceeded") from None
        except SettingError as error:
            raise ApiError(str(error), body.field_of(error.setting)) from None
        except ValueError as error:
            raise ApiError(str(error)) from None

    def _options(self, body: Body) -> Options:
        own, flags = dict(body.settings), self._defaults
        if body.structure:
            own["schema"] = self._schema(body.structure)
        if own.keys() & _WHAT_AN_ANSWER_IS:  # as in `_sampler`, a default gives way
            flags = {name: x for name, x in flags.items() if name not in _WHAT_AN_ANSWER_IS}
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
        elif "chat" not in own and not values.keys() & AS_SENT:
            values["chat"] = values.get("chat") or bool(self.model.tokenizer.chat_template)

        fixed: dict[str, Any] = {}
        if not self.is_routed(body.model):
            fixed = _IN_ORDER | (NO_WORDING if body.api == "completions" else {})
        if name := min(own.keys() & fixed, default=None):
            raise ApiError(f"here {name} needs the model {self.routed_name}", name)
        return Options.read(**values | fixed)

    def _schema(self, structure: Structure) -> SchemaLike | None:
        """Any object will do for `json_object`, so it keeps one that `--schema` describes."""
        wanted, flag = structure.schema(), self.options.shape
        narrows = flag and isinstance(flag.given, dict) and flag.given.get("type") == "object"
        return flag if wanted is ANY_OBJECT and narrows else wanted

    def _sampler(self, own: Mapping[str, Any]) -> Sampler:
        """A default gives way where a request's own field can't go with it."""
        flags = given_values(self.options.sampler)
        if "choices" in own:
            flags = {name: value for name, value in flags.items() if name in SCORING_SETTINGS}
        if own.keys() & {"schema", "regex"}:
            flags = {name: x for name, x in flags.items() if name not in _NOT_FROM_THE_LEFT}
        if own.get("cache") == "block":
            flags.pop("share_examples", None)
        if own.get("share_examples") and flags.get("cache") == "block":
            flags["cache"] = "nested"
        return Sampler(**flags | {name: own[name] for name in own.keys() & SAMPLER_NAMES})

    def _fills(self, body: Body, sampler: Sampler) -> bool:
        """Whether the answer has no end to find, or must fill a gap."""
        return bool(body.ignore_eos or sampler.ban_eos or body.suffix or not self.model.eos_ids)

    def _length(self, body: Body, sampler: Sampler) -> Length:
        """`max_tokens` is a cap, unless the answer fills its masks."""
        length = body.settings.get("gen_length", self._defaults.get("gen_length", "auto"))
        cap, endless = body.max_tokens, body.ignore_eos or sampler.ban_eos
        if cap and self._fills(body, sampler) and "gen_length" not in body.settings:
            if cap > MAX_LENGTH:
                message = f"here max_tokens is the number of masks, so at most {MAX_LENGTH:,}"
                raise ApiError(message, "max_tokens")
            return cap
        if length != "auto":
            return min(length, cap or length)
        return (cap or Options.gen_length) if endless else length

    def _asked(self, body: Body, query: Query, options: Options) -> Asked:
        model, routed = self.model, self.is_routed(body.model)
        if isinstance(query, Conversation):
            return self._chatted(body, query, options)
        text, ids = (query, None) if isinstance(query, str) else ("", query)
        if not routed:
            if options.choices and (body.suffix or ids is not None):
                raise ApiError("choices need the prompt as text, with no suffix", "choices")
            return RawPrompt(model, options, text, ids=ids, suffix=body.suffix)
        if ids is not None or body.suffix or not self._examples:
            raise ApiError(
                f"{self.routed_name} takes a prompt only as text, with no suffix, on a server that "
                f"has --examples to route it among; send a chat, or use {self.name}",
                "model",
            )
        return Asked(model, options, text, self._examples)

    def _chatted(self, body: Body, chat: Conversation, options: Options) -> Chatted:
        in_order, structure = not self.is_routed(body.model), body.structure
        if not in_order and chat.asked is None:
            message = f"{self.routed_name} routes the user's last message, and there is none"
            raise ApiError(message, body.asked_in)
        changes: dict[str, Any] = {}
        if chat.ends_with_a_result and not in_order:  # which means nothing away from its call
            in_order, changes = True, _IN_ORDER | {"score": options.score}
        native = self._knows_tools and options.chat and options.choices is None
        texts = [options.instruction, structure.instruction(listing=not native)]
        if not options.chat:  # there is no markup for a turn
            texts += [message.text for message in chat.loose]
        if (instruction := "\n\n".join(filter(None, texts))) != options.instruction or changes:
            options = dataclasses.replace(options, instruction=instruction, **changes)
        return Chatted(
            self.model,
            options,
            chat.query,
            chat.examples or self._examples,
            chat=chat,
            in_order=in_order,
            tools=structure.specifications() if native else None,
        )

    def _plan(self, body: Body, asked: Asked) -> Plan:
        model, options = self.model, asked.options
        _check_placements(options, len(asked.examples), body)
        query = _tokenized(asked)
        fixed = isinstance(body.settings.get("gen_length"), int)
        in_full = fixed or self._fills(body, options.sampler)
        if body.ignore_eos:  # nothing but the client's own stop strings ends the answer
            stop = query.prompt.stop if body.settings.get("stop") else ()
            query = query._replace(prompt=dataclasses.replace(query.prompt, end_ids=(), stop=stop))
            model = dataclasses.replace(model, eos_ids=())
            sampler = dataclasses.replace(options.sampler, ban_eos=False, defer_eos=False)
            options = dataclasses.replace(options, sampler=sampler)

        plan = resolve(model, query, (), options, cap=body.max_tokens, in_full=in_full)
        if plan.choices is not None:
            _check_choices(plan, own=bool(body.settings.keys() & {"choices", "weigh"}))
        if not plan.automatic:
            _check_trace_size(plan)
            return plan
        # An automatic length takes at most a step for each position, so its trace is a square.
        longest = math.isqrt(MOST_TRACED // len(plan.positions))
        if longest < plan.automatic.limit:
            return resolve(model, query, (), options, cap=longest, in_full=in_full)
        return plan


def _tokenized(asked: Asked) -> TokenizedQuery:
    if asked.options.choices is not None:
        prompt, choices, *_ = tokenize(asked.model, asked.query, asked.examples, asked.options)
        assert choices is not None
        if choices.blank is not None:
            choices = dataclasses.replace(choices, blank=asked.blank().reword(choices.blank))
        return TokenizedQuery(asked.reword(prompt), choices)
    outputs = [example[-1] for example in read_examples(asked.examples, asked.options.template)]
    if isinstance(asked, Chatted) and asked.in_order and asked.chat.examples:
        return TokenizedQuery(asked.prompt(), replies=outputs)
    return TokenizedQuery(asked.prompt(), outputs=outputs)


def _check_placements(options: Options, shots: int, body: Body) -> None:
    if (placements := len(options.positions or range(shots + 1))) > MOST_PLACEMENTS:
        raise ApiError(
            f"a request may have {MOST_PLACEMENTS} placements, and this one has {placements}; "
            "send fewer turns, or choose among them with positions",
            "positions" if options.positions else body.asked_in,
        )


def _check_choices(plan: Plan, own: bool) -> None:
    """Refuse an empty query, and too many tokens in choices that are the client's `own`."""
    assert plan.choice_tokens is not None
    if not plan.choice_tokens.asked:
        raise ApiError("the query is empty, so its choice would be a guess", "choices")
    tokens = sum(map(len, plan.choice_tokens.ids))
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
