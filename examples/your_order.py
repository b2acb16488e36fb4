"""An unmasking rule of your own. To the command it is --order examples/your_order.py:pc_sampler"""

import torch

import dllm_fast

FREQUENCY = torch.ones(2**18)  # of each token id: count them in a corpus. Here, all are alike.
SURPRISE = -(FREQUENCY / FREQUENCY.sum()).log()


def pc_sampler(confidence, tokens, masked, decay=0.25, clip=10.0):
    """PC-Sampler (Huang et al., arXiv 2508.13021): early, confident and rare tokens go first."""
    salience = (confidence * SURPRISE.to(tokens.device)[tokens]).clamp(max=clip)
    return salience.log() - decay * torch.arange(tokens.shape[1], device=tokens.device)


if __name__ == "__main__":
    model, sampler = dllm_fast.load("pocket"), dllm_fast.Sampler(order=pc_sampler)
    examples = [("DECADEBF", "EBADEBFC"), ("FACEBEAD", "CDABFBDE")]
    cipher = dict(instruction="Replace each letter as the examples do.")
    print(dllm_fast.route(model, "BADCAFED", examples, 12, sampler=sampler, **cipher).text)
