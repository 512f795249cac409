"""Turns what an engine writes for one candidate into the parts of a reply. Pure."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from modelyard.inference.engine_client import Candidate
from modelyard.inference.replies.calls import Call, calls_in_json
from modelyard.inference.replies.reader import Found, ReplyReader
from modelyard.inference.replies.spelling import Spelling
from modelyard.inference.replies.trimming import Trimmer
from modelyard.inference.vocabulary import Vocabulary


class Token(NamedTuple):
    id: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens in its place, and itself."""


class Written(NamedTuple):
    """A whole reply, or the part of one that is new. Only the last part has a finish reason."""

    text: str
    """The answer, without the spaces around it."""
    token_logprobs: list[float]
    """Of all tokens that were generated."""
    finish_reason: str | None
    reasoning: str = ""
    calls: Sequence[Call] = ()
    tokens: Sequence[Token] = ()
    """Those of the answer, if they were asked for."""


def joined(parts: Sequence[Written]) -> Written:
    return Written(
        "".join(part.text for part in parts),
        [logprob for part in parts for logprob in part.token_logprobs],
        parts[-1].finish_reason,
        "".join(part.reasoning for part in parts),
        [call for part in parts for call in part.calls],
        [token for part in parts for token in part.tokens],
    )


class CallList:
    """Reads calls that a grammar had the model write as JSON."""

    def __init__(self) -> None:
        self._text = ""

    def feed(self, text: str, is_last: bool = False) -> Iterator[Found]:
        self._text += text
        calls, rest = calls_in_json(self._text) if is_last else ([], "")
        yield from (Found("call", call=call) for call in calls)
        yield Found("answer", rest) if rest and not calls else Found("mark")


class Assembly:
    def __init__(
        self,
        vocabulary: Vocabulary,
        reader: ReplyReader | CallList | None,
        stopping_words: Sequence[str],
        parallel_calls: bool,
    ) -> None:
        """Without a reader, all text is the answer."""
        self.reader = reader
        self.pauses_at: Collection[str] = ()
        """The kinds of text that the model may not write freely."""
        self.paused_at: str | None = None
        self.reasoning = self.answer = ""
        """As they have been written so far."""
        self._has_called = False
        self._vocabulary = vocabulary
        self._parallel_calls = parallel_calls
        self._reasoning, self._answer = Trimmer(), Trimmer(stopping_words)
        self._unplaced: list[Token] = []
        """Those whose text the reader still holds back."""

    def whole(self, candidate: Candidate) -> Written:
        if not (candidate.token_ids and isinstance(self.reader, ReplyReader)):
            return self.take(candidate)
        # Which tokens are the answer's shows only if they are read one by one.
        parts = []
        for part in _by_token(candidate, Spelling(self._vocabulary)):
            parts.append(self.take(part))
            if parts[-1].finish_reason:
                break
        return joined(parts)._replace(token_logprobs=candidate.token_logprobs)

    def take(self, part: Candidate) -> Written:
        reason = part.finish_reason
        found = self.reader.feed(part.text, reason is not None) if self.reader else [Found("answer", part.text)]
        written = self._sorted(found, self._tokens(part))
        if self._is_complete:
            reason = "stop"
        elif reason == "stop" and "answer" in self.pauses_at and not self._has_called:
            self.paused_at = self.paused_at or "answer"
        if self.paused_at or not reason:
            return written._replace(token_logprobs=part.token_logprobs)
        return written._replace(
            text=written.text + self._answer.feed("", is_last=True),
            token_logprobs=part.token_logprobs,
            finish_reason="tool_calls" if reason == "stop" and self._has_called else reason,
        )

    @property
    def _is_complete(self) -> bool:
        return self._answer.has_stopped or (self._has_called and not self._parallel_calls)

    def _sorted(self, found: Iterable[Found], newest: list[Token]) -> Written:
        held, self._unplaced = self._unplaced, self._unplaced + newest
        reasoning, answer, calls, tokens = "", "", list[Call](), list[Token]()
        for one in found:
            text = self._without_special_tokens(one.text) if self.reader else one.text
            if one.kind in self.pauses_at and (one.kind != "answer" or text.strip()):
                if not self._has_called:
                    self.paused_at = one.kind
            elif one.kind == "reasoning":
                self.reasoning += text
                reasoning += self._reasoning.feed(text)
            elif one.call:
                self._has_called = True
                calls.append(one.call)
            elif one.kind == "answer" and (self.answer or text.strip() or not self.reader):
                self.answer += text
                answer += self._answer.feed(text)
                tokens, newest = tokens + held + newest, []
            # A mark may be recognised only by the token after it, which can be the first of the answer.
            held, self._unplaced = [], []
            if self.paused_at or self._is_complete:
                break
        return Written(answer, [], None, reasoning, calls, tokens)

    def _tokens(self, part: Candidate) -> list[Token]:
        """Without the one that ends the reply."""
        tokens = list(map(Token, part.token_ids, part.token_logprobs, part.top_logprobs))
        if tokens and part.finish_reason == "stop" and tokens[-1].id in self._vocabulary.special.values():
            tokens.pop()
        return tokens

    def _without_special_tokens(self, text: str) -> str:
        for token in set(self._vocabulary.special_in(text)):
            text = text.replace(self._vocabulary.decode([token]), "")
        return text


def _by_token(candidate: Candidate, spelling: Spelling) -> Iterator[Candidate]:
    """For a candidate that no stopping word has ended."""
    ids = candidate.token_ids[:-1] if candidate.finish_reason == "stop" else candidate.token_ids
    rows = zip(spelling.added_by_each(ids), ids, candidate.token_logprobs, candidate.top_logprobs, strict=False)
    for text, token, logprob, top in rows:
        yield Candidate(text, [logprob], None, [token], [top])
    yield Candidate("", [], candidate.finish_reason)
