"""Durations as people write them, such as 90s, 1h or 2d."""

import re

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def seconds_in(text: str) -> float | None:
    """None if the text is not a number with a unit."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip())
    return float(match[1]) * _SECONDS[match[2]] if match else None
