"""Models whose logits a test dictates."""

import dataclasses

import torch

from dllm_fast import Model
from dllm_fast.decoding.vocabulary import token_vocabulary

EXAMPLES = [("2 + 2", "4"), ("Spell cat backwards.", "tac"), ("Twice 8?", "16"), ("9 - 3", "6")]


def fixed(logits, device="cpu", **facts):
    """Predicts `logits`, [G, V], whatever it is shown."""
    logits = torch.as_tensor(logits).to(device)
    facts = {"mask_id": 0} | facts
    return Model(forward=lambda ids, _: logits.expand(len(ids), -1, -1), device=device, **facts)


def saying(model, tokens):
    """`model`, but it predicts `tokens`."""
    logits = 9.0 * torch.nn.functional.one_hot(torch.tensor(tokens), 448)
    return dataclasses.replace(model, forward=fixed(logits, model.device).forward)


def wishing(model, *wishes):
    """`model`, but it would like to write these texts, a byte at a time.

    It goes on with the first text that its answer so far allows. Where that is barred, it likes the
    next one. `wishes` may instead be one function from a row's text to such a list.
    """
    tokenizer, end = model.tokenizer, model.eos_ids[0]
    bytes_of = token_vocabulary(tokenizer, end).decode_bytes
    of_byte = {bytes_of([token]): token for token in range(len(tokenizer))}
    wished = wishes[0] if callable(wishes[0]) else lambda _: wishes

    def forward(ids, positions):
        logits = torch.zeros(*positions.shape, len(tokenizer))
        for own, row, places in zip(logits, ids, positions, strict=True):
            answer = [*row[places].tolist(), model.mask_id]
            begun = answer[: answer.index(model.mask_id)]
            spelled = bytes_of(begun).lstrip()
            for rank, wish in reversed([*enumerate(wished(tokenizer.decode(row)))]):
                if wish.encode().startswith(spelled):
                    rest = [of_byte[bytes([x])] for x in wish.encode()[len(spelled) :]] + [end]
                    rest = rest[: len(own) - len(begun)]
                    own[range(len(begun), len(begun) + len(rest)), rest] = 20.0 - 2 * rank
        return logits

    return dataclasses.replace(model, forward=forward, max_length=4096, trained_length=None)


def watched(model):
    """`model`, and the list that collects the token rows of each of its passes."""
    passes = []

    def forward(ids, positions):
        passes.append(ids.tolist())
        return model.forward(ids, positions)

    return dataclasses.replace(model, forward=forward), passes
