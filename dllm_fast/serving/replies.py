"""A request under way: the text that may be sent so far, and the reply as JSON.

The engine's thread only ever replaces a choice's text. The event loop sends what is new when it
gets to it, so a slow reader costs the engine nothing.
"""

import asyncio
import os
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

from dllm_fast.decoding.ending import Ending
from dllm_fast.engine.contest import Contest
from dllm_fast.engine.driver import Program, Work
from dllm_fast.engine.worker import Worker
from dllm_fast.routing.programs import routing
from dllm_fast.routing.request import Request
from dllm_fast.routing.results import RouteResult
from dllm_fast.serving.bodies import Body

Json = dict[str, Any]


def spelled(ending: Ending, tokens: list[int], mask_id: int, final: bool) -> str:
    """The text up to the first mask, end or stop string, unstripped.

    Unless `tokens` are `final`, it leaves out what may yet become a character or a stop string.
    """
    assert ending.decode is not None
    ends = (i for i, token in enumerate(tokens) if token == mask_id or token in ending.end_ids)
    length = next(ends, len(tokens))
    text = ending.decode(tokens[:length])
    cuts = [len(text)]
    if not final and tokens[length : length + 1] == [mask_id]:
        text = text.rstrip("\ufffd")
        cuts = [len(text)] + [
            start
            for stop in ending.stop
            for start in range(max(0, len(text) - len(stop)), len(text))
            if stop.startswith(text[start:])
        ]
    return text[: min(cuts + [text.index(stop) for stop in ending.stop if stop in text])]


def certain(contest: Contest, mask_id: int, strip: bool) -> str:
    """How the reply begins, whichever placement wins."""
    ending, texts = contest.course.ending, []
    for position, decode in contest.decodes.items():
        if position in contest.alive or contest.finished(position):
            tokens = decode.cells()[0].tolist()
            if contest.course.provisional and not _ends(ending, tokens, mask_id):
                return ""  # if this one wins, all may be decoded again
            text = spelled(ending, tokens, mask_id, final=False)
            texts.append(text.strip() if strip else text)
            if not texts[-1]:
                break
    return os.path.commonprefix(texts)  # noqa: RUF071 (these are not paths)


def _ends(ending: Ending, tokens: list[int], mask_id: int) -> bool:
    committed = tokens[: [*tokens, mask_id].index(mask_id)]
    return not set(tokens).isdisjoint(ending.end_ids) or ending.reached(committed)


class Choice:
    """One of a reply's answers. A continuation keeps its outer whitespace, unlike `route`."""

    def __init__(
        self, request: Request, continues: bool, diffusing: bool, changed: Callable[[], object]
    ) -> None:
        self.request, self._continues = request, continues
        self._diffusing, self._changed = diffusing, changed
        self.text = ""
        self.result: RouteResult | None = None  # set after the last `text`

    def program(self) -> Program[None]:
        request = self.request
        result = yield from routing(request)
        self.text = (
            spelled(request.ending, result.winner.tokens, request.model.mask_id, final=True)
            if self._continues and request.choices is None
            else result.text
        )
        self.result = result

    def watch(self, work: Work) -> None:
        if isinstance(work, Contest) and work.alive:
            if self._diffusing:
                text = work.leader()[1]
            else:
                text = certain(work, self.request.model.mask_id, strip=not self._continues)
                # It falls back when the engine starts over, or a tokenizer rereads a run of bytes.
                text = max(self.text, text, key=len)
            if text != self.text:
                self.text = text
                self._changed()


class Reply:
    """Submits `requests` at once. Make it, and use it, on the event loop."""

    def __init__(
        self, worker: Worker, body: Body, requests: Sequence[Request], routed: bool, continues: bool
    ) -> None:
        self._body, self._routed, self._changed = body, routed, asyncio.Event()
        self._head = {
            "id": f"{'chatcmpl' if body.chat else 'cmpl'}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model,
        }
        loop = asyncio.get_running_loop()

        def changed(_: object = None) -> None:
            loop.call_soon_threadsafe(self._changed.set)

        self._choices = [Choice(each, continues, body.diffusing, changed) for each in requests]
        self._futures = [
            worker.submit(choice.program(), choice.watch if body.stream else None)
            for choice in self._choices
        ]
        for future in self._futures:
            future.add_done_callback(changed)

    def cancel(self) -> None:
        """Free the rows of whatever is unfinished."""
        for future in self._futures:
            future.cancel()

    async def whole(self) -> Json:
        while any(choice.result is None for choice in self._choices):
            await self._change()
        choices = []
        for index, choice in enumerate(self._choices):
            message = {"role": "assistant", "content": choice.text}
            content = {"message": message} if self._body.chat else {"text": choice.text}
            choices.append(self._choice(index, content, choice.result))
        return self._envelope("chat.completion", choices) | {"usage": self.usage}

    async def chunks(self) -> AsyncIterator[Json]:
        """None comes before there is text, since clients time the first."""
        body, kind = self._body, "chat.completion.chunk"
        sent = dict.fromkeys(range(len(self._choices)), "")  # of those that are unfinished
        while sent:
            await self._change()
            for index, before in list(sent.items()):
                result, text = self._choices[index].result, self._choices[index].text
                if result is None and text == before:
                    continue
                sent[index], news = text, text if body.diffusing else text[len(before) :]
                if result is not None:
                    del sent[index]
                delta = ({} if before else {"role": "assistant"}) | {"content": news}
                content = {"delta": delta} if body.chat else {"text": news}
                yield self._envelope(kind, [self._choice(index, content, result)])
        if body.include_usage:
            yield self._envelope(kind, []) | {"usage": self.usage}

    @property
    def usage(self) -> dict[str, int]:
        """A prompt counts once, however many placements and choices it has."""
        prompt = sum(choice.request.prompt.length for choice in self._choices[:: self._body.n])
        answer = sum(c.result.winner.answer_length for c in self._choices if c.result)
        return dict(prompt_tokens=prompt, completion_tokens=answer, total_tokens=prompt + answer)

    async def _change(self) -> None:
        """Wait for new text or a result. A choice's failure is the whole reply's."""
        await self._changed.wait()
        self._changed.clear()
        for future in self._futures:
            if future.done():
                future.result()

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        kind = kind if self._body.chat else "text_completion"
        return {**self._head, "object": kind, "choices": choices}

    def _choice(self, index: int, content: Json, result: RouteResult | None) -> Json:
        choice = {"index": index, **content, "logprobs": None, "finish_reason": None}
        if result is None:
            return choice
        choice["finish_reason"] = "length" if result.winner.finish_reason == "length" else "stop"
        if result.winner.probabilities:
            choice["probabilities"] = result.winner.probabilities
        if self._routed:
            score = self._choices[index].request.settings.score
            confidences = [placement.scores.get(str(score)) for placement in result.placements]
            choice["routing"] = {"position": result.position, "confidences": confidences}
        return choice
