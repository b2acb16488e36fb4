"""Refuses a prompt that doesn't fit the model's context, with advice that would make it fit."""

from collections.abc import Mapping, Sequence

from dllm_fast.models.model import Model

_MAX_CHARACTERS_A_TOKEN = 100  # text past this times the context is refused untokenized

# The ways to make a prompt shorter.
SHORTEN_QUERY = "shorten the query"
DROP_EXAMPLES = "drop examples"
SHORTEN_INSTRUCTION = "shorten the instruction"
SHORTEN_ANSWER = "shorten {}"  # it takes the name by which the user knows the answer's length


class PromptTooLong(ValueError):
    """Raised when a prompt and its answer don't fit in the model's context."""


class NoRoomForAnswer(PromptTooLong):
    """Raised when a prompt and its answer's masks exceed the model's context.

    `savings` has the most tokens that each way of shortening the row could save.
    """

    def __init__(
        self, gen_length: int, prompt_length: int, max_length: int, savings: Mapping[str, int]
    ) -> None:
        super().__init__(gen_length, prompt_length, max_length, savings)

    def describe(self, name: str) -> str:
        """Return the message for a user who knows the answer's length by this name."""
        gen_length, prompt_length, max_length, savings = self.args
        answer = (
            f"{name} {gen_length}" if savings[SHORTEN_ANSWER] else f"a {gen_length}-token answer"
        )
        ways = _advice(savings, gen_length + prompt_length - max_length).format(name)
        return (
            f"{answer} and a {prompt_length:,}-token prompt exceed the model's {max_length:,} "
            f"tokens; {ways}"
        )

    def __str__(self) -> str:
        return self.describe("gen_length")


def _advice(savings: Mapping[str, int], excess: int) -> str:
    """Return the ways that can each save `excess`, or else the fewest that do so together.

    >>> _advice({"a": 3, "b": 9, "c": 7}, 5), _advice({"a": 3, "b": 9, "c": 7}, 12)
    ('b or c', 'b and c')
    """
    ways = sorted(savings, key=lambda way: -savings[way])
    if enough := [way for way in ways if savings[way] >= excess]:
        return " or ".join(enough)
    while ways[1:] and (sum(savings[way] for way in ways[:-1]) >= excess or not savings[ways[-1]]):
        del ways[-1]
    return " and ".join(ways)


def refuse_huge(model: Model, parts: Mapping[str, Sequence[str]], shots: int = 0) -> None:
    """Refuse texts that are far too long for the model, before time is spent on tokenizing them.

    `parts` has the texts under the way to shorten them.
    """
    sizes = {way: sum(map(len, texts)) for way, texts in parts.items()}
    characters, limit = sum(sizes.values()), model.max_length
    if limit and (characters > _MAX_CHARACTERS_A_TOKEN * limit or shots >= limit):
        way = DROP_EXAMPLES if shots >= limit else max(sizes, key=sizes.__getitem__)
        examples = f" and {shots:,} examples" if shots else ""
        raise PromptTooLong(
            f"a prompt of {characters:,} characters{examples} exceeds the model's {limit:,} "
            f"tokens; {way}"
        )
