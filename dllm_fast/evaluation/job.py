"""One run to make: its task, queries and settings, and how an answer is judged."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dllm_fast.evaluation.reading import Query
from dllm_fast.evaluation.selection import Selection
from dllm_fast.evaluation.shapes import Json
from dllm_fast.models.model import Model
from dllm_fast.models.tokens import encode
from dllm_fast.prompts.template import split_template
from dllm_fast.routing.request import Request
from dllm_fast.routing.settings import Settings, extractor
from dllm_fast.tasks import Row, Task


@dataclass(frozen=True)
class Job:
    task: Task
    selection: Selection
    folder: Path
    draw: Json  # the limit and seeds of `selection`, for the manifest
    settings: Settings
    attention: int  # queries whose attention flow is recorded
    grader: Callable[[str, Row], bool] | None = None  # the user's, in place of the task's
    traces: bool = False  # whether they are stored whole
    token_budget: int | None = None
    trims_space: bool = False  # a run of version 1 ends no query with a space, and goes on so

    def request(self, model: Model, text: str) -> Request:
        request = Request.of(model, text, self.selection.examples, self.settings)
        if not self.trims_space or self.settings.chat:
            return request
        lead = split_template(self.settings.template)[0].rstrip(" ").replace("{input}", text)
        prompt = dataclasses.replace(request.prompt, query=encode(model.tokenizer, lead))
        return dataclasses.replace(request, prompt=prompt)

    def judge(self, text: str, query: Query) -> tuple[str | None, bool]:
        """The final answer that a vote counts, and whether `text` is right."""
        vote = self.settings.vote
        answer = self.task.extract(text) if vote is None else extractor(vote)(text)
        final = answer if answer is None or isinstance(answer, str) else repr(answer)
        if self.grader is None:
            return final, self.task.grade(text, query.row)
        try:
            right = self.grader(text, query.row)
        except Exception as error:
            raise ValueError(
                f"the grader raised {error!r:.200} on query {query.id}, for the text {text!r:.60}; "
                "finished queries are kept, so mend it and resume"
            ) from error
        if not isinstance(right, bool | np.bool_):
            raise ValueError(
                f"the grader must return True or False, got {right!r:.60} on query {query.id}"
            )
        return final, bool(right)
