"""Samples tokens from logits, in vLLM's order: logit_bias, penalties, temperature, min_p, top_k, top_p."""

from collections.abc import Sequence

import torch

from modelyard_engine.api import CompletionRequest

_LOWEST_TEMPERATURE = 0.01
# top_p nearly always ends within this many tokens, and sorting the whole vocabulary takes as long as a step.
_LIKELY = 1024


def top_logprobs(logprobs: torch.Tensor, count: int) -> list[dict[int, float]]:
    """The likeliest tokens of each row, best first."""
    values, tokens = logprobs.topk(min(count, logprobs.shape[-1]))
    return [dict(zip(*row, strict=True)) for row in zip(tokens.tolist(), values.tolist(), strict=True)]


def bias(logits: torch.Tensor, request: CompletionRequest) -> torch.Tensor:
    # Some models read tokens that their head cannot write.
    biases = {int(token): value for token, value in request.logit_bias.items() if int(token) < logits.shape[-1]}
    if not biases:
        return logits
    row = logits.new_zeros(logits.shape[-1])
    row[list(biases)] = logits.new_tensor(list(biases.values()))
    return logits + row


def penalize(
    logits: torch.Tensor, request: CompletionRequest, prompt: torch.Tensor, replies: Sequence[Sequence[int]]
) -> torch.Tensor:
    """Repetition counts the prompt and the reply; presence and frequency count the reply alone."""
    if (request.repetition_penalty, request.presence_penalty, request.frequency_penalty) == (1, 0, 0):
        return logits
    written = prompt.new_tensor(replies)
    counts = torch.zeros_like(logits).scatter_add_(1, written, torch.ones_like(written, dtype=logits.dtype))
    if (penalty := request.repetition_penalty) != 1:
        seen = counts > 0
        seen[:, prompt] = True
        logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits).nan_to_num()
    return logits - request.frequency_penalty * counts - request.presence_penalty * (counts > 0)


def sample(logits: torch.Tensor, request: CompletionRequest, draws: Sequence[float]) -> torch.Tensor:
    """A token for each row. `draws` are uniform in [0, 1), so a row's token does not depend on the other rows."""
    if request.greedy:
        return logits.argmax(dim=-1)
    tokens = None
    if 0 < request.top_k < logits.shape[-1]:
        logits, tokens = logits.topk(request.top_k)
    # The likeliest token has the weight 1.
    weights = ((logits - logits.amax(dim=-1, keepdim=True)) / max(request.temperature, _LOWEST_TEMPERATURE)).exp()
    if request.min_p:
        weights = weights.masked_fill(weights < request.min_p, 0)
    if request.top_p < 1:
        enough = request.top_p * weights.sum(dim=-1, keepdim=True)
        if tokens is None:
            weights, tokens = _likeliest(weights, enough)
        beyond = weights.cumsum(dim=-1) - weights >= enough
        beyond[:, 0] = False
        weights = weights.masked_fill(beyond, 0)
    running = weights.cumsum(dim=-1)
    # Rounding must not carry a draw past the last token that has a weight.
    targets = running[:, -1:] * logits.new_tensor(draws)[:, None].clamp(max=1 - 1e-6)
    chosen = (running <= targets).sum(dim=-1, keepdim=True)
    return (chosen if tokens is None else tokens.gather(1, chosen))[:, 0]


def _likeliest(weights: torch.Tensor, enough: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    top, tokens = weights.topk(min(_LIKELY, weights.shape[-1]))
    if (top.sum(dim=-1, keepdim=True) < enough).any():
        top, tokens = weights.sort(descending=True)
    return top, tokens
