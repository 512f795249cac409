"""Merges a LoRA adapter into rows of its base model's weights."""

import torch

from modelyard_uploader.findings import Delta, Step, TokenRows


def merge(rows: torch.Tensor, first: int, step: Step, adapter: dict[str, torch.Tensor]) -> torch.Tensor:
    """Summed in float32 and rounded once. `first` is the number of the first row."""
    merged = rows.to(torch.float32, copy=True)
    if step.tokens:
        _put_tokens(merged, first, step.tokens, adapter[step.tokens.name].detach())
    if step.delta:
        _add(merged, first + step.delta.first_row, step.delta, adapter)
    return merged.to(rows.dtype)


def _put_tokens(rows: torch.Tensor, first: int, tokens: TokenRows, values: torch.Tensor) -> None:
    places = {index - first: place for place, index in enumerate(tokens.indices) if first <= index < first + len(rows)}
    if places:
        rows[list(places)] = values[list(places.values())].float()


def _add(rows: torch.Tensor, first: int, delta: Delta, adapter: dict[str, torch.Tensor]) -> None:
    # PEFT keeps the ranks of one expert together in A, and the experts of one rank together in B.
    a = torch.unflatten(adapter[delta.a].detach(), 0, (delta.experts, -1))
    b = torch.unflatten(adapter[delta.b].detach(), 1, (-1, delta.experts)).permute(2, 0, 1)
    left, right = (a.mT, b.mT) if delta.transposed else (b, a)
    height, end = left.shape[1], first + len(rows)
    for expert in range(first // height, (end - 1) // height + 1):
        top = expert * height
        low, high = max(first, top), min(end, top + height)
        # In one layout, so that a head with the embedding's factors is rounded as the embedding is, and stays tied.
        factors = (one.float().contiguous() for one in (left[expert, low - top : high - top], right[expert]))
        rows[low - first : high - first].addmm_(*factors, alpha=delta.scale)
    if delta.magnitude:
        rows *= (adapter[delta.magnitude].detach()[first:end].float() / rows.norm(dim=1)).unsqueeze(1)
