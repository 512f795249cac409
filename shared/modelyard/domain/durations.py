"""Durations as people write them, such as 90s, 1h or 2d."""

import re

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}


def seconds_in(text: str) -> float | None:
    """None if the text is not a number with a unit."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhdw])", text.strip())
    return float(match[1]) * _SECONDS[match[2]] if match else None


def roughly(seconds: float) -> str:
    """For an estimate, as in `about 20 minutes`."""
    if seconds < 90:
        return "about a minute" if seconds >= 45 else "less than a minute"
    return f"about {seconds / 60:.0f} minutes" if seconds < 5400 else f"about {seconds / 3600:.0f} hours"
