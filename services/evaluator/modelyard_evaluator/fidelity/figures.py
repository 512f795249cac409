"""From what the source and the served model expect of the same texts, to the figures that people read. Pure."""

import math
from typing import NamedTuple

import numpy as np

from modelyard.domain.evaluations.fidelity import USUAL_KL, Fidelity, kind_of_weights
from modelyard.domain.evaluations.records import Logprobs
from modelyard.statistics.arrays import Flags, Floats, Integers
from modelyard.statistics.clusters import standard_error
from modelyard.statistics.divergence import Likeliest, divergences

# JSON has no infinity.
_MOST_LOG_RATIO = 100


class Compared(NamedTuple):
    """One value for each counted token of a text."""

    divergence: Floats
    has_same_top: Flags
    loss: Floats
    """How much lower the served model's log-probability of the text's own token is."""


def compare(source: Logprobs, served: Logprobs) -> Compared:
    one, other = (Likeliest(np.array(side.top_tokens), np.array(side.top_logprobs)) for side in (source, served))
    return Compared(divergences(one, other), _greedy(one) == _greedy(other), np.subtract(source.actual, served.actual))


def _greedy(side: Likeliest) -> Integers:
    """In 16 bits the likeliest tokens often tie. Engines list those in any order, but write the lowest id."""
    chosen: Integers = np.where(side.logprobs == side.logprobs[:, :1], side.tokens, side.tokens.max()).min(axis=1)
    return chosen


def fidelity_of(texts: list[Compared], dataset: str, quantization: str) -> Fidelity:
    divergence, has_same_top, loss = map(np.concatenate, zip(*texts, strict=True))
    # The tokens of one text are not independent.
    error = standard_error(divergence, np.repeat(np.arange(len(texts)), [len(text.loss) for text in texts]))
    kl_mean, same_top_token = _rounded(divergence.mean()), round(float(has_same_top.mean()), 4)
    return Fidelity(
        kl_mean=kl_mean,
        kl_standard_error=None if error is None else _rounded(error),
        kl_p99=_rounded(np.quantile(divergence, 0.99)),
        same_top_token=same_top_token,
        perplexity_ratio=round(math.exp(min(loss.mean(), _MOST_LOG_RATIO)), 4),
        tokens=len(divergence),
        dataset=dataset,
        summary=f"It has the same likeliest token as its source {same_top_token:.1%} of the time, and its predictions "
        f"differ by a mean KL of {kl_mean:.3g}, where 0 means no difference. {_verdict(kl_mean, quantization)}",
    )


def _verdict(kl_mean: float, quantization: str) -> str:
    if (weights := kind_of_weights(quantization)) is None:
        eight, four = USUAL_KL["8-bit"], USUAL_KL["4-bit"]
        return f"The usual figure is below {eight} for 8-bit weights, and below {four} for 4-bit ones."
    most = USUAL_KL[weights]
    if kl_mean <= most:
        return f"That is within the {most} that is usual for {weights} weights."
    causes = "the engine, its arguments, the adapter or the stored weights"
    causes += "" if quantization == "none" else ", or try more bits"
    return f"That is above the {most} that is usual for {weights} weights, so look for a fault in {causes}."


def _rounded(value: float | np.floating) -> float:
    return float(f"{round(float(value), 9):.4g}")
