"""Holds a reply to a grammar: before each token, llguidance says which tokens may follow."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import llguidance
import llguidance.hf
import torch

from modelyard_engine.api import RequestError
from modelyard_engine.prompts import Prompts

# A verbose error repeats the whole grammar.
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


class Constraint:
    """How far one candidate has got in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher, end_token: int) -> None:
        self._matcher = matcher
        self.end_token = end_token
        """Allowed only where the text is complete."""

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self.end_token)

    def forbidden_after(self, reply: list[int], width: int) -> torch.Tensor:
        """True for each of `width` tokens that may not come next. Call it once before each token of the reply."""
        if reply:
            self._matcher.consume_token(reply[-1])
        forbidden = torch.frombuffer(bytearray(self._matcher.compute_logit_bias()), dtype=torch.uint8)[:width] == 0
        if self._matcher.is_error() or forbidden.all():
            cause = self._matcher.get_error() or "the model has no token that fits"
            raise RequestError(f"The grammar cannot be followed after {len(reply)} tokens: {cause}")
        # A head may have more rows than the tokenizer has tokens.
        return torch.nn.functional.pad(forbidden, (0, width - len(forbidden)), value=True)


class Grammars:
    def __init__(self, prompts: Prompts, end_tokens: frozenset[int]) -> None:
        self._tokenizer = prompts.tokenizer
        self._end_tokens = end_tokens
        # A large grammar takes a second, in which the server has to go on answering.
        self._thread = ThreadPoolExecutor(1, "grammars")

    async def compile(self, grammar: str) -> Constraint:
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._compile, grammar)

    def _compile(self, grammar: str) -> Constraint:
        lark = llguidance.LLMatcher.grammar_from_lark(grammar)
        matcher = llguidance.LLMatcher(self._tokens, lark, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise RequestError(f"Grammar error: {matcher.get_error()}")
        return Constraint(matcher, self._tokens.eos_token)

    @cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        """Built for the first grammar, so that an engine that never gets one does not pay for it."""
        end = self._tokenizer.eos_token_id
        try:
            return llguidance.hf.from_tokenizer(
                self._tokenizer, eos_token=min(self._end_tokens, default=None) if end is None else end
            )
        except ValueError as error:
            raise RequestError(f"A grammar is not supported with this model's tokenizer: {error}") from None
