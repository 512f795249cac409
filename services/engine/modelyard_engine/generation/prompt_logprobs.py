"""How likely the model finds each token of a prompt, for `prompt_logprobs`."""

from typing import Any

import torch

from modelyard_engine.decoding.decoders import Decoder
from modelyard_engine.generation.sampling import top_logprobs


def read_logprobs(decoder: Decoder[Any], prompt: list[int], top: int) -> tuple[list[dict[int, float]], torch.Tensor]:
    """A row for each token but the first, with the `top` likeliest in its place. Also the logits of the next token."""
    rows: list[dict[int, float]] = []
    for logits in decoder.read(prompt):
        following = prompt[len(rows) + 1 :][: len(logits)]
        logprobs = logits[: len(following)].float().log_softmax(dim=-1)
        chosen = logprobs[range(len(following)), following]
        if chosen.isnan().any():
            raise FloatingPointError("the model's output is not finite")
        found = zip(following, chosen.tolist(), top_logprobs(logprobs, top), strict=True)
        rows += [{token: logprob} | others for token, logprob, others in found]
    return rows, logits[-1:]
