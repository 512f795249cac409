"""Merges a LoRA adapter into rows of its base model's weights."""

import torch

from modelyard_uploader.findings import Delta


def merge(rows: torch.Tensor, first: int, delta: Delta, adapter: dict[str, torch.Tensor]) -> torch.Tensor:
    """Summed in float32 and rounded once. `first` is the number of the first row."""
    a, b = adapter[delta.a].detach(), adapter[delta.b].detach()
    left, right = (a.T, b.T) if delta.transposed else (b, a)
    own = slice(first, first + len(rows))
    merged = torch.addmm(rows.float(), left[own].float(), right.float(), alpha=delta.scale)
    if delta.magnitude:
        merged *= (adapter[delta.magnitude].detach()[own].float() / merged.norm(dim=1)).unsqueeze(1)
    return merged.to(rows.dtype)
