"""Proves that the engine applies an attached adapter: the base model must read the same text differently."""

from statistics import fmean

from modelyard.errors import SubmissionError
from modelyard.inference.engine_client import EngineClient

# A GPU's results vary with what else is in the batch, so the base is read twice, and one bad round proves nothing.
_ROUNDS = 3
_OVER_NOISE = 2
_ROUNDING = 1e-5


async def adapter_effect(adapted: EngineClient, base: EngineClient, tokens: list[int], timeout: float) -> float:
    """The mean absolute change in a token's log-probability. Raises if that is no more than the engine's own noise."""
    for _ in range(_ROUNDS):
        before, own, after = [await one.prompt_logprobs(tokens, timeout=timeout) for one in (base, adapted, base)]
        effect, noise = min(_distance(own, before), _distance(own, after)), _distance(before, after)
        if effect > max(_OVER_NOISE * noise, _ROUNDING):
            return effect
    raise SubmissionError(
        "adapter_has_no_effect",
        f"The adapter does not change the model's log-probabilities: they differ from the base's by {effect:.2g} on "
        f"average, and the base differs from itself by {noise:.2g}. It is untrained, or the engine ignores it.",
        "Submit a trained checkpoint. If this is one, resubmit with adapter_mode: merge.",
    )


def _distance(first: list[float], second: list[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(first, second, strict=True))
