"""Sampler settings."""

from dataclasses import dataclass

from dllm_fast.checks import check_choice, check_int, check_real


@dataclass(frozen=True, kw_only=True)
class Sampler:
    """How each pass picks tokens and positions. The default is greedy, most confident first.

    Routing scores always come from the model's own softmax, whatever is set here.

    Attributes:
        order: Which positions go first: "confidence", "margin", "entropy" or "random".
        block_length: Fill the answer left to right in blocks of this length; the last may be
            shorter. None is one block.
        threshold: Instead of a fixed schedule, commit every position whose token has at least
            this probability, and always at least one.
        temperature: 0 takes the best token; above 0, tokens are drawn.
        top_p: Keep the fewest best tokens whose probabilities add up to more than this.
        top_k: Keep this many best tokens. Both filters change the order even at temperature 0.
        seed: Fixes the random draws. They never touch the global generator.
        guidance: Classifier-free guidance w, as cond + w (cond - uncond). It doubles the rows.
        ban_eos: Never commit the end-of-text token.
        defer_eos: Positions that predict end-of-text or end-of-turn go last.

    >>> Sampler(block_length=32, threshold=0.9).order
    'confidence'
    """

    order: str = "confidence"
    block_length: int | None = None
    threshold: float | None = None
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    guidance: float = 0.0
    ban_eos: bool = False
    defer_eos: bool = False

    def __post_init__(self) -> None:
        check_choice("order", self.order, ("confidence", "margin", "entropy", "random"))
        check_real("temperature", self.temperature, 0)
        check_real("guidance", self.guidance, 0)
        for name, low in (("block_length", 1), ("top_k", 1), ("seed", 0)):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name), low)
        if self.threshold is not None:
            check_real("threshold", self.threshold, 0, 1)
        if self.top_p is not None:
            check_real("top_p", self.top_p, 0, 1, open_low=True)


def is_greedy(sampler: Sampler) -> bool:
    """Whether the fused kernels can pick the tokens and positions."""
    filtered = sampler.top_k is not None or sampler.top_p not in (None, 1)
    return not (filtered or sampler.temperature or sampler.order == "random")
