"""Route around a sampler that stays as it is: record its confidences, and keep the surest row."""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

import dllm_fast
from dllm_fast import ops

model = dllm_fast.load("pocket")
examples = [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE"), ("CAFEFADE", "ADCBCDEB")]
instruction = "Replace each letter as the examples do."
prompt = dllm_fast.Prompt.from_text(model, "BADCAFED", examples, instruction=instruction)


def net(x: Tensor) -> Tensor:
    """Your model, from tokens [B, L] to logits [B, L, V]."""
    return model.forward(x, torch.arange(x.shape[1], device=x.device).expand_as(x))


def generate(net: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Your sampler, which fills masks wherever they stand and knows nothing of routing."""
    for _ in range(int((x[0] == model.mask_id).sum())):
        confidence, token = net(x).softmax(-1).max(-1)
        surest = confidence.masked_fill(x != model.mask_id, -1).argmax(-1, keepdim=True)
        x = x.scatter(1, surest, token.gather(1, surest))
    return x


# Routing starts here. The N+1 rows have one length, so they make one batch.
rows = [prompt.row(position, 12, model.mask_id) for position in range(len(examples) + 1)]
x = torch.tensor([row.ids for row in rows], device=model.device)
answer = torch.arange(len(rows))[:, None], torch.tensor([row.answer for row in rows])
trace = []


def recording_net(x: Tensor) -> Tensor:
    logits = net(x)
    trace.append(ops.confidence(logits[answer])[0])
    return logits


x = generate(recording_net, x)
recording_net(x)  # the score includes a pass over the finished answers
scores = torch.stack(trace).mean((0, 2)).tolist()

ended = (itertools.takewhile(lambda t: t not in model.eos_ids, ids) for ids in x[answer].tolist())
texts = [model.tokenizer.decode(list(ids)).strip() for ids in ended]
# As in `route`, an empty answer loses to any other, and a tie goes to the later position.
winner = max(range(len(rows)), key=lambda p: (bool(texts[p]), scores[p], p))
print(texts[winner])
