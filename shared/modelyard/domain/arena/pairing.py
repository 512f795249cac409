"""Which two models should battle next. Those with the least certain ratings are chosen most often. Pure."""

import random
from collections.abc import Mapping

# The standard error of a model with about 50 battles. A new model gets no more traffic than such a model.
_MAX_STANDARD_ERROR = 50.0


def pairing_weights(standard_error: float | None) -> tuple[float, float]:
    """The weights as first model and as opponent. Opponents are spread more evenly, which connects new models."""
    standard_error = min(standard_error or _MAX_STANDARD_ERROR, _MAX_STANDARD_ERROR)
    return standard_error**2, standard_error


def choose_pair(standard_errors: Mapping[str, float | None], chance: random.Random) -> tuple[str, str]:
    """Two of at least two models, in random order."""
    weights = {name: pairing_weights(standard_error) for name, standard_error in standard_errors.items()}
    pair = chance.choices(list(weights), [first for first, _ in weights.values()])
    del weights[pair[0]]
    pair += chance.choices(list(weights), [second for _, second in weights.values()])
    chance.shuffle(pair)
    return pair[0], pair[1]
