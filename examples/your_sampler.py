"""Keep the sampler: one call replaces its softmax, max, topk and scatter."""

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from dllm_fast import ops

NAME = "answerdotai/ModernBERT-base"
net, tokenizer = AutoModelForMaskedLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
text = "The capital of Italy is[MASK][MASK] It lies on the Tiber."
x, answer, mask_id = (
    tokenizer(text, return_tensors="pt").input_ids,
    slice(6, 8),
    tokenizer.mask_token_id,
)

unmask_step = torch.where(x[:, answer] == mask_id, -1, 0)  # only a -1 is ever overwritten
with torch.no_grad():
    for step in range(2):
        logits = net(x).logits[:, answer]
        ops.unmask_step(logits, x[:, answer], unmask_step, k=1, step=step, mask_id=mask_id)
print(tokenizer.decode(x[0, answer]).strip())
