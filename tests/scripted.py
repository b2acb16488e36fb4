"""Models whose logits a test dictates."""

import dataclasses

import torch

from dllm_fast import Model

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


def watched(model):
    """`model`, and the list that collects the token rows of each of its passes."""
    passes = []

    def forward(ids, positions):
        passes.append(ids.tolist())
        return model.forward(ids, positions)

    return dataclasses.replace(model, forward=forward), passes
