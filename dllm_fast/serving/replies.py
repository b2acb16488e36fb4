"""A request under way: the text that may be sent so far, and how each answer ended.

The engine's thread only ever replaces a choice's text. The event loop sends what is new when it
gets to it, so a slow reader costs the engine nothing.
"""

import asyncio
import dataclasses
import os
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

from dllm_fast.decoding.sequence import DecodePlan, DecodeSequence
from dllm_fast.engine.decode_work import DecodeWork
from dllm_fast.engine.jobs import Program, RequestGroup, Work
from dllm_fast.engine.thread import EngineThread
from dllm_fast.routing.plan import Plan
from dllm_fast.routing.programs import routing
from dllm_fast.routing.results import RouteResult
from dllm_fast.serving.bodies import Body

Json = dict[str, Any]


def certain(decode_work: DecodeWork, strip: bool, pattern: bool = False) -> str:
    """How the reply begins, whichever placement wins."""
    ending, texts = decode_work.plan.ending, []
    for position, decode in decode_work.sequences.items():
        if position in decode_work.alive or decode_work.finished(position):
            tokens = decode.cells()[0].tolist()
            if decode_work.plan.may_grow and not _ends(decode_work.plan, decode, tokens):
                return ""  # if this one wins, all may be decoded again
            text = ending.spelled(tokens, final=False)
            if pattern and text[:1].isspace():
                return ""  # only the whole answer shows whether the pattern wants that space
            texts.append(text.strip() if strip else text)
            if not texts[-1]:
                break
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)


def _ends(decode_plan: DecodePlan, decode: DecodeSequence, tokens: list[int]) -> bool:
    if decode_plan.grammar is not None:  # a stop string within a value ends nothing
        return decode.stopped or decode.parses
    return not set(tokens).isdisjoint(decode_plan.ending.end_ids) or decode_plan.ending.reached(
        tokens
    )


class Outcome(NamedTuple):
    """All that a reply keeps of a result, whose traces are far larger."""

    cut_short: bool
    tokens: int
    cached: int  # tokens of the prompt that had been prefilled for another request
    extras: Json  # our own fields of a choice

    @classmethod
    def of(cls, result: RouteResult, score: object) -> "Outcome":
        winner, extras = result.winner, Json()
        if winner.probabilities:
            extras["probabilities"] = winner.probabilities
        if score is not None:
            confidences = [placement.scores.get(str(score)) for placement in result.placements]
            extras["routing"] = {"position": result.position, "confidences": confidences}
        return cls(
            winner.finish_reason == "length", winner.answer_length, result._cached_tokens, extras
        )


@dataclasses.dataclass(eq=False)
class Choice:
    """One of a reply's answers. One that `continues` keeps its outer whitespace, unlike `route`."""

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

    def _seeded(self) -> Plan:
        """What is drawn has a seed: if the engine starts a stream over, it must write the same."""
        sampler = self.plan.sampler
        draws = sampler.temperature or sampler.order == "random"
        if not (draws if sampler.seed is None else self.draw):
            return self.plan
        seed = secrets.randbits(64) if sampler.seed is None else sampler.seed + self.draw
        return dataclasses.replace(self.plan, sampler=dataclasses.replace(sampler, seed=seed))

    def watch(self, work: Work) -> None:
        if isinstance(work, DecodeWork) and work.alive:
            if self.diffusing:
                text = work.leader()[1]
            else:
                # It falls back when the engine starts over, or a tokenizer rereads a run of bytes.
                pattern = self.plan.regex is not None
                text = max(self.text, certain(work, not self.continues, pattern), key=len)
            if text != self.text:
                self.text = text
                self.changed()


class Update(NamedTuple):
    choice: int
    before: str  # the text of its last update
    text: str
    outcome: Outcome | None  # in its last update
    tool: str | None = None  # that it calls; the texts are then the arguments


class Usage(NamedTuple):
    prompt: int
    completion: int
    cached: int


class Reply:
    """Submits `n` choices for each of `plans` at once. Make and use it on the event loop."""

    def __init__(
        self, engine: EngineThread, body: Body, plans: Sequence[Plan], continues: bool
    ) -> None:
        loop, event, group = asyncio.get_running_loop(), asyncio.Event(), RequestGroup(evicts=True)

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
        """Free the rows of whatever is unfinished."""
        for future in self._futures:
            future.cancel()

    async def updates(self) -> AsyncIterator[Update]:
        """Until every choice has ended. One's failure is the whole reply's."""
        sent = dict.fromkeys(range(len(self.choices)), "")  # of those that are unfinished
        while sent:
            await self._changed.wait()
            self._changed.clear()
            for index, before in list(sent.items()):
                if self._futures[index].done():
                    self._futures[index].result()
                outcome, text = self.choices[index].outcome, self.choices[index].text
                cut_short = outcome is not None and outcome.cut_short
                tool, text = self._structure.read(text, final=bool(outcome), cut_short=cut_short)
                if outcome is not None:
                    del sent[index]
                elif text == before:
                    continue
                else:
                    sent[index] = text
                yield Update(index, before, text, outcome, tool)

    @property
    def usage(self) -> Usage:
        """A prompt counts once, however many placements and choices it has."""
        prompt = sum(plan.prompt.length for plan in self._plans)
        ended = [(choice.draw, choice.outcome) for choice in self.choices if choice.outcome]
        cached = sum(outcome.cached for draw, outcome in ended if not draw)
        return Usage(prompt, sum(outcome.tokens for _, outcome in ended), cached)
