"""Which two models should battle next. Those with the least certain ratings are chosen most often. Pure."""

import random
from collections.abc import Mapping

# That of a model with some 50 battles. A newcomer gets no more of the traffic than such a one does.
_MOST_DOUBT = 50.0


def pairing_weights(doubt: float | None) -> tuple[float, float]:
    """As the first of a pair, and as its opponent. Opponents are spread more evenly, which links newcomers in."""
    doubt = min(doubt or _MOST_DOUBT, _MOST_DOUBT)
    return doubt**2, doubt


def choose_pair(doubts: Mapping[str, float | None], chance: random.Random) -> tuple[str, str]:
    """Two of at least two models, in random order."""
    weights = {name: pairing_weights(doubt) for name, doubt in doubts.items()}
    pair = chance.choices(list(weights), [first for first, _ in weights.values()])
    del weights[pair[0]]
    pair += chance.choices(list(weights), [second for _, second in weights.values()])
    chance.shuffle(pair)
    return pair[0], pair[1]
