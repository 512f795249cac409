"""How likely the model finds each token of a prompt, for `prompt_logprobs`."""

from typing import Any

import torch

from modelyard_engine.decoding.decoders import Decoder

MAX_PROMPT = 1024
"""Some decoders hold a row of logits for every token at once, and no memory is reserved for that."""


def read_logprobs(decoder: Decoder[Any], prompt: list[int]) -> list[float]:
    """The log-probability of each token except the first."""
    logprobs: list[float] = []
    for logits in decoder.read(prompt[:-1]) if prompt[1:] else ():
        following = torch.tensor(prompt[len(logprobs) + 1 :][: len(logits)], device=logits.device)
        chosen = logits.float().log_softmax(dim=-1).gather(1, following[:, None])[:, 0]
        if chosen.isnan().any():
            raise FloatingPointError("the model's output is not finite")
        logprobs += chosen.tolist()
    return logprobs
