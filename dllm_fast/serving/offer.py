"""What a server offers: one model under two names, and the defaults that a request may change."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from dllm_fast.decoding.sampler import Length, Sampler
from dllm_fast.decoding.shapes import SchemaLike
from dllm_fast.models.model import Model
from dllm_fast.ops.step import MAX_LENGTH
from dllm_fast.prompts.prompt import Example, PromptTooLong, read_examples
from dllm_fast.routing.request import Request, check_forward
from dllm_fast.routing.settings import NAMES, SAMPLER_NAMES, Settings
from dllm_fast.serving.bodies import Body, Query
from dllm_fast.serving.messages import Conversation
from dllm_fast.serving.prompting import AS_SENT, NO_WORDING, Asked, Chatted, RawPrompt
from dllm_fast.serving.refusal import Refusal
from dllm_fast.serving.structure import ANY_OBJECT, Structure
from dllm_fast.serving.templating import knows_tools

MOST_PLACEMENTS = 33
MOST_WEIGHED = 2048  # tokens of the choices, over all placements
MOST_TRACED = 2**27  # confidences that one answer keeps until it ends
MOST_IDLE = 2**22  # of those, in steps that take no pass, and so are all made in one turn

_IN_ORDER: dict[str, Any] = dict(positions=[-1], search="exhaustive", vote=None, score=None)
_WHAT_AN_ANSWER_IS = {"choices", "schema", "regex"}
_NOT_FROM_THE_LEFT = ("order", "ban_eos", "defer_eos")
_OF_A_WEIGHING = ("seed", "guidance", "share_examples")


class Offer:
    """`defaults` are arguments of `route`, and `examples` serve a request that brings none."""

    def __init__(
        self,
        model: Model,
        name: str,
        defaults: Mapping[str, Any],
        examples: Sequence[Example] = (),
    ) -> None:
        self.settings = Settings(**defaults)
        check_forward(model, self.settings)
        self.model, self.name, self.routed_name = model, name, f"{name}:routed"
        self._knows_tools = knows_tools(model.tokenizer)
        self._defaults, self._examples = dict(defaults), examples
        if defaults.get("steps") == defaults.get("gen_length"):  # a step a token, at any length
            self._defaults.pop("steps", None)

    def is_routed(self, name: str) -> bool:
        if name not in (self.name, self.routed_name):
            message = f"there is no model {name!r:.80}; use {self.name} or {self.routed_name}"
            raise Refusal(message, "model", 404, "model_not_found")
        return name == self.routed_name

    def continues(self, body: Body) -> bool:
        """Whether the reply goes on from the client's own text."""
        if isinstance(chat := body.queries[0], Conversation):
            return bool(chat.prefill)
        return not self.is_routed(body.model)

    def request(self, body: Body, query: Query) -> Request:
        """For one of the body's queries. This tokenizes, and finds every fault of the client's."""
        try:
            settings = self._settings(body)
            check_forward(self.model, settings)
            request = self._request(body, self._asked(body, query, settings))
            if request.choices is not None:
                _check_choices(request, own=bool(body.settings.keys() & {"choices", "weigh"}))
            return _within_memory(_endless(request, body) if body.ignore_eos else request)
        except PromptTooLong as error:
            name = "gen_length" if "gen_length" in body.settings else "max_tokens"
            message = str(error).replace("gen_length", name)
            raise Refusal(message, body.asked_in, code="context_length_exceeded") from None
        except ValueError as error:
            named = (name for name in body.settings if name in str(error).split()[:2])
            structured = body.structure and str(error).startswith("schema")
            param = body.structured_by if structured else next(named, None)
            raise Refusal(str(error), param) from None

    def _settings(self, body: Body) -> Settings:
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
            raise Refusal(f"here {name} needs the model {self.routed_name}", name)
        return Settings(**values | fixed)

    def _schema(self, structure: Structure) -> SchemaLike | None:
        """Any object will do for `json_object`, so it keeps one that `--schema` describes."""
        wanted, flag = structure.schema(), self.settings.shape
        narrows = flag and isinstance(flag.given, dict) and flag.given.get("type") == "object"
        return flag if wanted is ANY_OBJECT and narrows else wanted

    def _sampler(self, own: Mapping[str, Any]) -> Sampler:
        """A default gives way where a request's own field can't go with it."""
        default = self.settings.sampler
        flags = {name: getattr(default, name) for name in default._given}
        if "choices" in own:
            flags = {name: value for name, value in flags.items() if name in _OF_A_WEIGHING}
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
                raise Refusal(message, "max_tokens")
            return cap
        if length != "auto":
            return min(length, cap or length)
        return (cap or Settings.gen_length) if endless else length

    def _asked(self, body: Body, query: Query, settings: Settings) -> Asked:
        model, routed = self.model, self.is_routed(body.model)
        if isinstance(query, Conversation):
            return self._chatted(body, query, settings)
        text, ids = (query, None) if isinstance(query, str) else ("", query)
        if not routed:
            if settings.choices and (body.suffix or ids is not None):
                raise Refusal("choices need the prompt as text, with no suffix", "choices")
            return RawPrompt(model, settings, text, ids=ids, suffix=body.suffix)
        if ids is not None or body.suffix or not self._examples:
            raise Refusal(
                f"{self.routed_name} takes a prompt only as text, with no suffix, on a server that "
                f"has --examples to route it among; send a chat, or use {self.name}",
                "model",
            )
        return Asked(model, settings, text, self._examples)

    def _chatted(self, body: Body, chat: Conversation, settings: Settings) -> Chatted:
        in_order, structure = not self.is_routed(body.model), body.structure
        if not in_order and chat.asked is None:
            message = f"{self.routed_name} routes the user's last message, and there is none"
            raise Refusal(message, body.asked_in)
        changes: dict[str, Any] = {}
        if chat.ends_with_a_result and not in_order:  # which means nothing away from its call
            in_order, changes = True, _IN_ORDER | {"score": settings.score}
        native = self._knows_tools and settings.chat and settings.choices is None
        texts = [settings.instruction, structure.instruction(listing=not native)]
        if not settings.chat:  # there is no markup for a turn
            texts += [message.text for message in chat.loose]
        if (instruction := "\n\n".join(filter(None, texts))) != settings.instruction or changes:
            settings = dataclasses.replace(settings, instruction=instruction, **changes)
        return Chatted(
            self.model,
            settings,
            chat.query,
            chat.examples or self._examples,
            chat=chat,
            in_order=in_order,
            tools=structure.specifications() if native else None,
        )

    def _request(self, body: Body, asked: Asked) -> Request:
        settings = asked.settings
        _check_placements(settings, len(asked.examples), body)
        if settings.choices is not None:
            request = Request.of(self.model, asked.query, asked.examples, settings)
            choices = request.choices
            assert choices is not None
            if choices.blank is not None:
                choices = dataclasses.replace(choices, blank=asked.blank().reword(choices.blank))
            return dataclasses.replace(
                request, prompt=asked.reword(request.prompt), choices=choices
            )
        known = [example[-1] for example in read_examples(asked.examples, settings.template)]
        # A conversation's earlier replies only hint at the next one's length.
        talks = isinstance(asked, Chatted) and asked.in_order and bool(asked.chat.examples)
        fixed = isinstance(body.settings.get("gen_length"), int)
        return Request(
            self.model,
            asked.prompt(),
            settings,
            outputs=() if talks else known,
            replies=known if talks else (),
            longest=body.max_tokens,
            whole=fixed or self._fills(body, settings.sampler),
        )


def _check_placements(settings: Settings, shots: int, body: Body) -> None:
    if (placements := len(settings.positions or range(shots + 1))) > MOST_PLACEMENTS:
        raise Refusal(
            f"a request may have {MOST_PLACEMENTS} placements, and this one has {placements}; "
            "send fewer turns, or choose among them with positions",
            "positions" if settings.positions else body.asked_in,
        )


def _check_choices(request: Request, own: bool) -> None:
    """The engine lays out every row of a weighing at once, so a client's `own` are bounded."""
    assert request.choices is not None
    if not request.choices.asked:
        raise Refusal("the query is empty, so its choice would be a guess", "choices")
    tokens = sum(map(len, request.choices.ids))
    if own and tokens * len(request.positions) > MOST_WEIGHED:
        raise Refusal(
            f"choices of {tokens:,} tokens in all, at {len(request.positions)} placements, exceed "
            f"the {MOST_WEIGHED:,} that a request may weigh",
            "choices",
        )


def _endless(request: Request, body: Body) -> Request:
    """Nothing but the client's own stop strings ends its answer."""
    stop = request.prompt.stop if body.settings.get("stop") else ()
    prompt = dataclasses.replace(request.prompt, end_ids=(), stop=stop)
    sampler = dataclasses.replace(request.settings.sampler, ban_eos=False, defer_eos=False)
    return dataclasses.replace(
        request,
        model=dataclasses.replace(request.model, eos_ids=()),
        prompt=prompt,
        settings=dataclasses.replace(request.settings, sampler=sampler),
    )


def _within_memory(request: Request) -> Request:
    """A trace has a confidence for each placement, step and position."""
    placements, length = len(request.positions), request.gen_length
    if request.settings.gen_length == "auto":  # which takes at most a step a position
        longest = math.isqrt(MOST_TRACED // placements)
        return dataclasses.replace(request, longest=longest) if longest < request.limit else request
    steps = request.plan[-1].step
    for count, kind, most in (
        (steps, "steps", MOST_TRACED),
        (steps - length, "spare steps", MOST_IDLE),
    ):
        if placements * count * length > most:
            raise Refusal(
                f"{placements} placements times {count:,} {kind} times {length:,} masks exceed the "
                f"{most:,} that an answer may have; lower one of them",
                "steps",
            )
    return request
