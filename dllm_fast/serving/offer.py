"""What a server offers: one model under two names, and the defaults that a request may change."""

import dataclasses
import math
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from dllm_fast.checks import check_int
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Example, Prompt, PromptTooLong
from dllm_fast.routing.length import LONGEST
from dllm_fast.routing.request import Request, check_forward
from dllm_fast.routing.settings import NAMES, SAMPLER_NAMES, Settings
from dllm_fast.serving.bodies import Body, Refusal

MOST_PLACEMENTS = 33
MOST_WEIGHED = 2048  # tokens of the choices, over all placements

_IN_ORDER: dict[str, Any] = dict(positions=[-1], search="exhaustive", vote=None, score=None)
_AS_SENT: dict[str, Any] = {"template": "{input}{output}", "separator": ""}
_NO_WORDING: dict[str, Any] = _AS_SENT | {"instruction": "", "chat": False}


class Offer:
    """`defaults` are arguments of `route`, and `examples` serve a request that brings none."""

    def __init__(
        self,
        model: Model,
        name: str,
        defaults: Mapping[str, Any],
        examples: Sequence[Example] = (),
    ) -> None:
        check_forward(model, Settings(**defaults))
        self.model, self.name, self.routed_name = model, name, f"{name}:routed"
        self._defaults, self._examples = dict(defaults), examples
        if defaults.get("steps") == defaults.get("gen_length"):  # a step a token, at any length
            self._defaults.pop("steps", None)

    def is_routed(self, body: Body) -> bool:
        if body.model not in (self.name, self.routed_name):
            message = f"there is no model {body.model!r:.80}; use {self.name} or {self.routed_name}"
            raise Refusal(message, "model", 404, "model_not_found")
        return body.model == self.routed_name

    def continues(self, body: Body) -> bool:
        """Whether the reply goes on from the prompt as it was sent, with no wording around it."""
        return not body.chat and not self.is_routed(body)

    def requests(self, body: Body, most_tokens: int) -> list[Request]:
        """One for each choice, whose rows hold about `most_tokens` at once. This tokenizes."""
        try:
            settings, longest = self._settings(body)
            each = []
            for query in body.queries:
                request = self._request(body, query, settings, longest)
                if body.settings.keys() & {"choices", "weigh"}:
                    _check_choices(request)
                each.append(_within(request, most_tokens))
            return [_reseeded(request, i, body.stream) for request in each for i in range(body.n)]
        except PromptTooLong as error:
            message = str(error).replace("gen_length", "max_tokens")
            param = "messages" if body.chat else "prompt"
            raise Refusal(message, param, code="context_length_exceeded") from None
        except ValueError as error:
            named = (name for name in body.settings if name in str(error).split()[:2])
            raise Refusal(str(error), next(named, None)) from None

    def _settings(self, body: Body) -> tuple[Settings, int]:
        """And the most that an automatic length may grow to."""
        own = body.settings
        drawing = {name: value for name, value in own.items() if name in SAMPLER_NAMES}
        values = self._defaults | {name: value for name, value in own.items() if name in NAMES}
        sampler = values.get("sampler", Sampler())
        # A default gives way where a request's own field can't go with it.
        if "choices" in own:
            sampler = Sampler(seed=sampler.seed, guidance=sampler.guidance)
        if own.keys() & {"choices", "vote"}:
            values["search"] = own.get("search", "exhaustive")
        values["sampler"] = sampler = dataclasses.replace(sampler, **drawing)

        if body.max_tokens and values.get("gen_length") != "auto":
            values["gen_length"] = min(body.max_tokens, own.get("gen_length", body.max_tokens))
        length = values.setdefault("gen_length", "auto")
        if values.get("steps") and "steps" not in own and length != "auto":
            blocks = math.ceil(length / (sampler.block_length or length))
            values["steps"] = max(values["steps"], blocks)

        if "chat" not in own and own.keys() & _AS_SENT:
            values["chat"] = False
        elif "chat" not in own and not values.keys() & _AS_SENT:
            values["chat"] = values.get("chat") or bool(self.model.tokenizer.chat_template)

        fixed = {} if self.is_routed(body) else _IN_ORDER
        if self.continues(body):
            fixed = fixed | _NO_WORDING
        if name := min(own.keys() & fixed, default=None):
            raise Refusal(f"here {name} needs the model {self.routed_name}", name)
        return Settings(**values | fixed), body.max_tokens or LONGEST

    def _request(
        self, body: Body, query: str | list[int], settings: Settings, longest: int
    ) -> Request:
        if self.continues(body):
            return self._continuation(query, body.suffix, settings, longest)
        examples = body.turns or self._examples
        if not isinstance(query, str) or body.suffix or not (body.chat or examples):
            raise Refusal(
                f"{self.routed_name} takes a prompt only as text, with no suffix, on a server that "
                f"has --examples to route it among; send a chat, or use {self.name}",
                "model",
            )
        if (placements := len(settings.positions or [None, *examples])) > MOST_PLACEMENTS:
            raise Refusal(
                f"a request may have {MOST_PLACEMENTS} placements, and this one has {placements}; "
                "send fewer turns, or choose among them with positions",
                "positions" if settings.positions else "messages",
            )
        request = Request.of(self.model, query, examples, settings, longest)
        if body.turns and not self.is_routed(body) and settings.gen_length == "auto":
            # A conversation's earlier replies say nothing of the next one's length.
            return dataclasses.replace(request, outputs=())
        return request

    def _continuation(
        self, query: str | list[int], suffix: str, settings: Settings, longest: int
    ) -> Request:
        model, parts = self.model, {}
        if not isinstance(query, str):
            vocabulary = len(model.tokenizer)
            check_int("a token id of the prompt", max(query, default=0), 0, vocabulary - 1)
            query, parts = "", dict[str, Any](query=query, opening=(), closing=())
        if suffix:
            parts["after"] = Prompt.from_text(model, suffix, **_AS_SENT).query
        if parts and settings.choices:
            raise Refusal("choices need the prompt as text, with no suffix", "choices")
        request = Request.of(model, query, (), settings, longest)
        return dataclasses.replace(request, prompt=dataclasses.replace(request.prompt, **parts))


def _check_choices(request: Request) -> None:
    """The engine lays out every row of a weighing at once."""
    tokens = 0 if request.choices is None else sum(map(len, request.choices.ids))
    if tokens * len(request.positions) > MOST_WEIGHED:
        raise Refusal(
            f"choices of {tokens:,} tokens in all, at {len(request.positions)} placements, exceed "
            f"the {MOST_WEIGHED:,} that a request may weigh",
            "choices",
        )


def _within(request: Request, tokens: int) -> Request:
    """A large request's placements take turns, which leaves room for others in each pass."""
    settings = request.settings
    rows = max(settings.twins, tokens // (request.prompt.length + request.limit))
    if rows >= (settings.max_rows or len(request.positions) * settings.twins):
        return request
    return request.under(dataclasses.replace(settings, max_rows=rows))


def _reseeded(request: Request, choice: int, stream: bool) -> Request:
    """A stream always has a seed: if the engine starts it over, it must write the same again."""
    settings, sampler = request.settings, request.settings.sampler
    if not (stream if sampler.seed is None else choice):
        return request
    seed = secrets.randbits(64) if sampler.seed is None else sampler.seed + choice
    sampler = dataclasses.replace(sampler, seed=seed)
    return request.under(dataclasses.replace(settings, sampler=sampler))
