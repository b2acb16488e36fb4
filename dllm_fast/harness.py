"""Routing as the model "dllm_fast" of lm-evaluation-harness. Importing this registers it.

`python -m dllm_fast.harness` is the `lm_eval` command with that model known.
"""

import dataclasses
import re
from typing import Any

import dllm_fast
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.extras import require
from dllm_fast.models import tokens
from dllm_fast.models.model import Model
from dllm_fast.prompts.prompt import Prompt
from dllm_fast.prompts.wording import Wording
from dllm_fast.routing.settings import FIELDS, from_flat

require("lm_eval.models", "lm-eval")  # also registers the harness's own models

from lm_eval.api.model import LM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from tqdm import tqdm  # noqa: E402

__all__ = ["RoutedLM"]

# The harness words the prompt itself.
_ARGUMENTS = {f.name for f in (*FIELDS, *dataclasses.fields(Sampler))} - {
    "sampler",
    *(f.name for f in dataclasses.fields(Wording)),
}


def split_context(context: str, marker: str, separator: str) -> tuple[str, list[str], str]:
    """The description, the examples and the query. Joined, they are `context` again.

    The first marker to open a line starts an example; later ones must follow `separator`.
    """
    first = re.search(f"^{re.escape(marker)}", context, re.MULTILINE)
    if first is None:
        raise ValueError(
            f"no line of the context starts with the marker {marker!r}; set marker= to the text "
            f"that starts each example of this task. The context ends with {context[-80:]!r}"
        )
    boundary = f"(?<={re.escape(separator)})(?={re.escape(marker)})"
    *examples, query = re.split(boundary, context[first.start() :])
    return context[: first.start()], examples, query


@register_model("dllm_fast")
class RoutedLM(LM):
    """Answers `generate_until` requests from the most confident placement.

    Args:
        pretrained: A hub id, a folder or a `Model`.
        marker: The text that starts each example, and the query.
        separator: The task's `fewshot_delimiter`.
        gen_length: By default the task's `max_gen_toks`, or else 256.
        device: As for `load`.
        dtype: As for `load`.
        batch_size: Ignored: the placements of one query are the batch.
        max_batch_size: Ignored.
        options: Fields of `Sampler`, and the settings of `route` but those that word a prompt.
    """

    def __init__(
        self,
        pretrained: str | Model,
        marker: str = "Question:",
        separator: str = "\n\n",
        gen_length: int | None = None,
        device: str | None = None,
        dtype: str | None = None,
        batch_size: object = None,
        max_batch_size: object = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if unknown := options.keys() - _ARGUMENTS:
            raise ValueError(f"unknown model argument {min(unknown)!r}; see help(RoutedLM)")
        if not all(text and isinstance(text, str) for text in (marker, separator)):
            raise ValueError(f"marker and separator must be text, got {marker!r}, {separator!r}")
        self.options = from_flat(options)
        self.sampler = self.options.pop("sampler")
        self.marker, self.separator, self.gen_length = marker, separator, gen_length
        loaded = isinstance(pretrained, Model)
        self.model: Any = pretrained if loaded else dllm_fast.load(str(pretrained), device, dtype)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        answers = []
        for request in tqdm(requests, "Routing", disable=disable_tqdm):
            answers.append(self._answer(*request.args))
            self.cache_hook.add_partial("generate_until", request.args, answers[-1])
        return answers

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        raise NotImplementedError(
            "dllm_fast runs generate_until tasks only: routing compares decoded answers, "
            "and a log-likelihood task has none"
        )

    loglikelihood_rolling = loglikelihood

    def _answer(self, context: str, settings: dict[str, Any]) -> str:
        model, sampler, until = self.model, self.sampler, settings.get("until") or []
        stop = [text for text in ([until] if isinstance(until, str) else until) if text]
        if settings.get("do_sample", settings.get("temperature")):
            asked = {name: settings[name] for name in ("top_p", "top_k") if settings.get(name)}
            temperature = settings.get("temperature", sampler.temperature or 1.0)
            sampler = dataclasses.replace(sampler, temperature=temperature, **asked)

        description, examples, query = split_context(context, self.marker, self.separator)
        opening, asking, after, *shown = (
            tokens.encode(model.tokenizer, text)
            for text in (description, query.rstrip(" "), self.separator, *examples)
        )
        opening = (*model.opening_ids, *opening)
        prompt = Prompt(asking, shown, after, opening, closing=model.closing_ids, stop=stop)
        length = settings.get("max_gen_toks", 256) if self.gen_length is None else self.gen_length
        result = dllm_fast.route(model, prompt, gen_length=length, sampler=sampler, **self.options)

        # Not `result.text`, which is stripped: a completion of code needs its indentation.
        winner = result.placements[result.position]
        text = tokens.decode(model.tokenizer, winner.tokens[: winner.answer_length])
        return text[: min((text.index(s) for s in stop if s in text), default=None)]


if __name__ == "__main__":
    require("lm_eval.__main__", "lm-eval").cli_evaluate()
