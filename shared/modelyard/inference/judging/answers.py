"""Reads a chat judge's answer as the share of the win that goes to reply A. Pure."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

_SHARES = {"a": 1.0, "b": 0.0, "tie": 0.5}

_MARKS = r"""[\s*_`"'#()\[\]]{0,8}"""
_NOUN = r"(?:reply|response|answer|output|option)"
_LEAD = (
    rf"(?:(?:the |my )?(?:final )?(?:verdict|answer|winner|choice|better (?:{_NOUN}|one)){_MARKS}(?: ?is:?|:)"
    r"|it(?:'s| is)(?: a\b)?)"
)
_NAMED = rf"{_MARKS}(?:{_LEAD}{_MARKS})?(?:{_NOUN} {_MARKS})?(?P<label>a|b|tie){_MARKS}"
_IS_BETTER = r"(?<=\W)is (?:the )?better\b"
_WHOLE_LINE = re.compile(rf"{_NAMED}(?:{_IS_BETTER}(?: {_NOUN}| one)?)?[.!]?{_MARKS}", re.IGNORECASE | re.ASCII)
_WITH_A_REASON = re.compile(
    rf"{_NAMED}(?:(?:{_IS_BETTER}(?: {_NOUN}| one)?)?,? ?\b(?:because|since)\b|{_IS_BETTER}(?: {_NOUN}| one)?\.|\. )",
    re.IGNORECASE | re.ASCII,
)
_HEADING = re.compile(rf"[#*][#* ]{{0,8}}{_NOUN} [ab][*\s]*", re.IGNORECASE | re.ASCII)
_LINE = re.compile(r"\S.*")
_REASONING = re.compile(r".*(?:</think>|\[/THINK\])", re.DOTALL)
_OPEN_REASONING = re.compile(r"<think>|\[THINK\]")


class SaidToken(NamedTuple):
    text: str
    top: Sequence[tuple[str, float]]
    """The likeliest tokens in its place, with their log-probabilities."""


class Said(NamedTuple):
    text: str
    is_cut_off: bool = False
    tokens: Sequence[SaidToken] = ()
    """Empty if the judge gives no probabilities. They may begin with its reasoning."""


class _Found(NamedTuple):
    share: float
    position: int


def share_of_first(said: Said) -> float | None:
    """None unless the text states one verdict. Probabilities then say how sure the judge is of it."""
    stated = _verdict_in(said.text, said.is_cut_off)
    if stated is None:
        return None
    weighed = _weighed(said, stated.share)
    return stated.share if weighed is None else weighed


def _verdict_in(text: str, is_cut_off: bool) -> _Found | None:
    start = reasoning.end() if (reasoning := _REASONING.match(text)) else 0
    if _OPEN_REASONING.search(text, start):
        return None
    lines = list(_LINE.finditer(text, start))
    # The end of an answer that was cut off may be the start of any sentence.
    whole = lines[:-1] if is_cut_off and not text.endswith("\n") else lines
    whole = [line for line in whole if line is lines[-1] or not _HEADING.fullmatch(line[0])]
    found = list(_stated(_WHOLE_LINE, whole, is_whole=True))
    with_reasons = list(_stated(_WITH_A_REASON, lines, is_whole=False))
    # A lone line in the middle may be a quotation, so it can only contradict a verdict.
    ends = [*lines[:1], *([] if is_cut_off else lines[-1:])]
    verdicts = [one for one in with_reasons + found if any(end.start() <= one.position < end.end() for end in ends)]
    if not verdicts or len({one.share for one in found + with_reasons}) > 1:
        return None
    return min(verdicts, key=lambda one: one.position)


def _stated(pattern: re.Pattern[str], lines: list[re.Match[str]], *, is_whole: bool) -> Iterator[_Found]:
    for line in lines:
        if match := pattern.fullmatch(line[0].rstrip()) if is_whole else pattern.match(line[0]):
            yield _Found(_SHARES[match["label"].lower()], line.start() + match.start("label"))


def _weighed(said: Said, stated: float) -> float | None:
    """From the probabilities at the token where the judge names its verdict."""
    found = _verdict_in("".join(token.text for token in said.tokens), said.is_cut_off)
    if found is None or found.share != stated:
        return None
    chosen = said.tokens[bisect_right(list(accumulate(len(token.text) for token in said.tokens)), found.position)]
    # The chosen token may be only the start of `tie`.
    shares = _SHARES | {_bare(chosen.text): stated}
    weights = [
        (shares[_bare(text)], math.exp(min(logprob, 0))) for text, logprob in chosen.top if _bare(text) in shares
    ]
    total = sum(weight for _, weight in weights)
    if not (total and any(text == chosen.text for text, _ in chosen.top)):
        return None
    return sum(share * weight for share, weight in weights) / total


def _bare(token: str) -> str:
    return re.sub(r"[\W_]+", "", token).lower()
