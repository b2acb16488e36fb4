"""Follows a running request: the text that may be sent so far, and how each answer ended.

The engine's thread only ever replaces a choice's text. The event loop sends the new text when it
gets to it, so a slow reader costs the engine nothing.
"""

import asyncio
import dataclasses
import os
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

from dllm_fast.decoding.schemas.tool_calls import Parts
from dllm_fast.engine.decode_work import DecodeWork
from dllm_fast.engine.jobs import Program, RequestGroup, Work
from dllm_fast.engine.thread import EngineThread
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.programs import routing
from dllm_fast.routing.results import RouteResult
from dllm_fast.serving.bodies import Body
from dllm_fast.serving.errors import ApiError

Json = dict[str, Any]


def _settled_text(work: DecodeWork, strip: bool, pattern: bool) -> str:
    """Return the text with which the reply begins, whichever placement wins."""
    # If the answers that a search kept fail the validator, it goes back to those that it dropped.
    texts, may_go_back = [], work.decode_plan.validates
    for position, sequence in work.sequences.items():
        if may_go_back or position in work.alive or work.finished(position):
            if work.decode_plan.may_grow and not sequence.has_ended():
                return ""  # if this placement wins, all may be decoded again with more room
            text = work.decode_plan.ending.spelled(sequence.cells()[0].tolist(), final=False)
            if pattern and text[:1].isspace():
                return ""  # only the whole answer shows whether the pattern wants that space
            # Mere whitespace may turn out to be an empty answer, which a dropped placement beats.
            texts.append(text.strip() if strip or text.isspace() else text)
            if not texts[-1]:
                break
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)


class Outcome(NamedTuple):
    """What a reply keeps of a `RouteResult`, whose traces are far larger."""

    cut_short: bool
    tokens: int
    cached: int  # tokens of the prompt that had been prefilled for another request
    extras: Json  # our own fields of a choice

    @classmethod
    def of(cls, result: RouteResult, score: object) -> "Outcome":
        winner, extras = result.winner, Json()
        if winner.probabilities:
            extras["probabilities"] = winner.probabilities
        if winner._mismatch:
            extras["parse_error"] = winner._mismatch
        if score is not None:
            confidences = [placement.scores.get(str(score)) for placement in result.placements]
            extras["routing"] = {"position": result.position, "confidences": confidences}
        cut_short = winner.finish_reason == "length"
        return cls(cut_short, winner.answer_length, result._cached_tokens, extras)


@dataclasses.dataclass(eq=False)
class Choice:
    """One of a reply's answers, with its text so far.

    A choice that `continues` the client's text keeps its outer whitespace, which `route` strips.
    """

    plan: Plan
    changed: Callable[[], object]
    draw: int = 0  # which of the prompt's answers it is
    continues: bool = False
    diffusing: bool = False
    text: str = ""
    outcome: Outcome | None = None  # set after the last `text`

    def __post_init__(self) -> None:
        self.continues &= self.plan.choices is None and self.plan.grammar is None

    def program(self) -> Program[None]:
        plan = self._seeded()
        result = yield from routing(plan)
        self.text = plan.ending.spelled(result.winner.tokens) if self.continues else result.text
        self.outcome = Outcome.of(result, plan.score)

    def read(self) -> tuple[Parts, Outcome | None]:
        """Return the content and the call that may be sent so far, and the outcome once it ends."""
        outcome, text = self.outcome, self.text  # the engine's thread sets the outcome last
        if self.plan.grammar is None or (calls := self.plan.grammar.shape.calls) is None:
            return Parts(text), outcome
        cut_short = outcome is not None and outcome.cut_short
        return calls.parts(text, final=outcome is not None, cut_short=cut_short), outcome

    def _seeded(self) -> Plan:
        """Return the plan with this choice's own seed.

        A choice that draws always gets a seed, so that a stream repeats its text if the engine
        starts it over.
        """
        sampler = self.plan.sampler
        draws = sampler.temperature or sampler.order == "random"
        if not (draws if sampler.seed is None else self.draw):  # no seed is needed, or it has one
            return self.plan
        seed = secrets.randbits(64) if sampler.seed is None else sampler.seed + self.draw
        return dataclasses.replace(self.plan, sampler=dataclasses.replace(sampler, seed=seed))

    def watch(self, work: Work) -> None:
        """Update the text after a pass. This runs on the engine's thread."""
        if isinstance(work, DecodeWork) and work.alive:
            if self.diffusing:
                text = work.leader()[1]
            else:
                # Settled text shrinks if the engine starts over or a tokenizer rereads some bytes.
                pattern = self.plan.regex is not None
                text = max(self.text, _settled_text(work, not self.continues, pattern), key=len)
            if text != self.text:
                self.text = text
                self.changed()


class Update(NamedTuple):
    """A change in the text of one choice, or its end."""

    choice: int
    before: Parts  # the choice as of its previous update
    now: Parts
    outcome: Outcome | None  # set in the choice's last update

    @property
    def new_content(self) -> str:
        return self.now.content[len(self.before.content) :]

    @property
    def new_arguments(self) -> str:
        return self.now.arguments[len(self.before.arguments) :]


class Usage(NamedTuple):
    prompt: int
    completion: int
    cached: int


class Reply:
    """A running request, with `n` choices for each of `plans`. Use it only on the event loop."""

    def __init__(
        self, engine: EngineThread, body: Body, plans: Sequence[Plan], continues: bool
    ) -> None:
        loop, event = asyncio.get_running_loop(), asyncio.Event()
        group = RequestGroup(evicts=True)

        def changed(_: object = None) -> None:
            loop.call_soon_threadsafe(event.set)

        self._changed, self._plans, self._structure = event, plans, body.structure
        self.choices = [
            Choice(plan, changed, draw, continues, body.diffusing)
            for plan in plans
            for draw in range(body.n)
        ]
        self._futures = [
            engine.submit(choice.program(), choice.watch if body.stream else None, group)
            for choice in self.choices
        ]
        for future in self._futures:
            future.add_done_callback(changed)

    def cancel(self) -> None:
        """Cancel the unfinished choices, which frees their rows."""
        for future in self._futures:
            future.cancel()

    async def updates(self) -> AsyncIterator[Update]:
        """Yield updates until every choice has ended. If any choice fails, the reply fails."""
        sent = dict.fromkeys(range(len(self.choices)), Parts(""))  # of each unfinished choice
        while sent:
            await self._changed.wait()
            self._changed.clear()
            for index, before in list(sent.items()):
                if self._futures[index].done():
                    self._futures[index].result()
                now, outcome = self.choices[index].read()
                if outcome is not None:
                    self._check(now, outcome)
                    del sent[index]
                elif now == before:
                    continue
                else:
                    sent[index] = now
                yield Update(index, before, now, outcome)

    def _check(self, answer: Parts, outcome: Outcome) -> None:
        """Fail the reply if this answer is invalid, and the client asked for no such answer."""
        if (cause := outcome.extras.get("parse_error")) and self._structure.is_strict(answer.tool):
            message = f"the model's answer doesn't match the schema: {cause}"
            raise ApiError(message, status=422, code="invalid_answer")

    @property
    def usage(self) -> Usage:
        """The reply's tokens. A prompt counts once, however many placements and choices it has."""
        prompt = sum(plan.prompt.length for plan in self._plans)
        ended = [(choice.draw, choice.outcome) for choice in self.choices if choice.outcome]
        cached = sum(outcome.cached for draw, outcome in ended if not draw)
        return Usage(prompt, sum(outcome.tokens for _, outcome in ended), cached)
