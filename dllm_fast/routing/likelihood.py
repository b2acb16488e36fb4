"""`log_likelihood`: how likely a given answer is, at any placement."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dllm_fast.checks import check_choice, check_int
from dllm_fast.decoding.sampler import Sampler
from dllm_fast.engine.core import complete
from dllm_fast.models.forward.caching import CachingForward
from dllm_fast.models.model import Model
from dllm_fast.ops.step import MAX_LENGTH
from dllm_fast.prompts.choices import check_spelled, continuations
from dllm_fast.prompts.prompt import Example, Prompt, read_examples
from dllm_fast.prompts.room import PromptTooLong
from dllm_fast.prompts.wording import SEPARATOR, TEMPLATE
from dllm_fast.routing.arguments import settings_among, takes_settings
from dllm_fast.routing.estimators import SAMPLES, Candidate, Estimator, likelihoods
from dllm_fast.routing.options import Options
from dllm_fast.routing.query import given_prompt
from dllm_fast.routing.resolve import check_context, check_forward, resolve
from dllm_fast.routing.settings import METHODS


@takes_settings
def log_likelihood(
    model: Model,
    query: str | Prompt | Mapping[str, Any],
    answer: str | Sequence[int],
    examples: Iterable[Example] = (),
    position: int = -1,
    *,
    method: str = "bound",
    samples: int = SAMPLES,
    seed: int = 0,
    guidance: float = 0.0,
    share_examples: bool | None = None,
    fast: bool = False,
    template: str = TEMPLATE,
    separator: str = SEPARATOR,
    instruction: str = "",
    stop: str | Sequence[str] | None = None,
    chat: bool | None = None,
    max_rows: int | None = None,
    backend: str | None = None,
) -> float:
    """The natural log of the probability of `answer`, where `decode` would put its masks.

    The other arguments are those of `decode`. The answer is scored whole, whatever `stop` is.

    Args:
        answer: Text, as an example's output would be, or token ids. After a `Prompt`, text
            brings its own leading space.
        method: "bound" is the chain rule's mean over all orders of the tokens, a lower bound.
            "chain" goes from left to right. "confident" reveals the likeliest token each time.
        samples: The most rows for the bound. It is exact if they are 2^L - 1 for L tokens.
        seed: Fixes the draws of a bound that isn't exact.
        guidance: As in `Sampler`.
        share_examples: As in `Sampler`: each row computes only the query and the answer.
        fast: Share the examples if the model can, unless `share_examples` is False.

    >>> from dllm_fast import load
    >>> model, examples = load("pocket"), [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
    >>> cipher = dict(instruction="Replace each letter as the examples do.")
    >>> log_likelihood(model, "BADCAFED", "FDEADCBE", examples, method="chain", **cipher) > -1
    True
    """
    sharing: dict[str, Any] = {} if share_examples is None else {"share_examples": share_examples}
    options = Options.read(
        **settings_among(locals()),
        gen_length=1,
        positions=[position],
        sampler=Sampler(seed=seed, guidance=guidance, **sharing),
    )
    check_choice("method", method, METHODS)
    check_int("samples", samples, 1)
    pairs = read_examples(examples, template)
    check_forward(model, options.sampler)
    given = given_prompt(query)
    if given and given.blanks:
        raise ValueError("log_likelihood scores one answer, so its Prompt can't have blanks")
    plan = resolve(model, query, pairs, options, in_full=True)
    estimator = Estimator.of(plan, method, samples)
    if isinstance(answer, str):
        if model.tokenizer is None:
            raise ValueError("this model has no tokenizer; give the answer as token ids")
        lead = " " * plan.prompt._spaces if answer and not given else ""
        (ids,) = continuations(model.tokenizer, plan.prompt.query, [lead + answer])
        check_spelled(model.tokenizer, "answer", answer, ids)
    else:
        ids = _answer_ids(model, answer)
    _check_room(model, plan.prompt, len(ids))
    candidate = Candidate(plan.prompt, plan.positions[0], ids)
    return float(complete(model, likelihoods([candidate], estimator, model)).values[0])


def _answer_ids(model: Model, answer: Sequence[int]) -> tuple[int, ...]:
    if not isinstance(answer, Sequence):
        raise ValueError(f"answer must be text or a list of token ids, got {answer!r:.80}")
    if not answer:
        raise ValueError("the answer is empty: it has no token ids")
    if any(isinstance(token, str) for token in answer):
        raise ValueError(
            "answer is a list of texts, and log_likelihood scores one; call it for each, or "
            "compare them with route(..., choices=[...])"
        )
    last = model.forward.shape.vocab - 1 if isinstance(model.forward, CachingForward) else None
    for token in answer:
        check_int("a token id of the answer", token, 0, last)
    if model.mask_id in answer:
        raise ValueError(f"the answer holds the mask, id {model.mask_id}, which is never an answer")
    return tuple(map(int, answer))


def _check_room(model: Model, prompt: Prompt, length: int) -> None:
    limit = model.max_length
    if length > (room := min(MAX_LENGTH, limit - prompt.length if limit else MAX_LENGTH)):
        ways = "drop examples or score" if prompt.examples and length <= MAX_LENGTH else "score"
        raise PromptTooLong(
            f"the answer has {length:,} tokens, and {room:,} fit beside this {prompt.length:,}-"
            f"token prompt; {ways} the answer in parts"
        )
    check_context(model, prompt, length, adjustable=False)
