"""Has an engine write the candidates of one chat.

Stopping words and grammars apply to the answer, but an engine would apply them to reasoning too. So for a model whose
text has to be read, we look for the stopping words ourselves. And where a grammar is needed, the model first writes
freely until it begins its answer or a call; a second request then goes on from there under the grammar.
"""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.submissions.submission import GenerationParams
from modelyard.inference.engine_options import Decoding
from modelyard.inference.prompt import Prompt
from modelyard.inference.replies.assembly import Assembly, CallList, Written, joined
from modelyard.inference.replies.marks import TOOL_MARKS
from modelyard.inference.replies.options import Options, Schema, calls_schema
from modelyard.inference.replies.reader import ReplyReader, chat_parsing
from modelyard.inference.replies.sampler import Sampler, all_of, distinct_candidates
from modelyard.inference.vocabulary import Piece, Vocabulary


class Writer:
    def __init__(
        self,
        sampler: Sampler,
        vocabulary: Vocabulary,
        template: ChatTemplate | None,
        prompt: Prompt,
        params: GenerationParams,
        tools: Sequence[Schema],
        options: Options,
    ) -> None:
        self._sampler, self._vocabulary, self._prompt = sampler, vocabulary, prompt
        self._params, self._tools, self._options = params, tools, options
        self._tool_marks = TOOL_MARKS.get(template.tool_format or "") if template and tools else None
        self._template = template if template and (template.reasoning_format or self._tool_marks) else None
        """None if all that the model writes is its answer."""
        self._calls_schema = calls_schema(tools, options, self._tool_marks) if self._tool_marks else None
        self._decoding = Decoding(options.json_schema, options.logit_bias, options.top_logprobs)

    async def candidates(self) -> list[Written]:
        """One call for all of them, unless a grammar may take over in the middle."""
        tokens, params, seed = self._prompt.tokens, self._params, self._options.seed
        if not self._template:
            found = await self._sampler.complete(tokens, params, self._decoding, seed)
            if self._options.top_logprobs is None:
                return [Written(one.text.strip(), one.token_logprobs, one.finish_reason) for one in found]
            return [Assembly(self._vocabulary, None, (), True).whole(one) for one in found]
        await _load_parser()
        count = distinct_candidates(params)
        if self._pauses_at or (count == 1 and params.stopping_words):
            seeds = [None if seed is None else seed ^ number for number in range(count)]
            return await all_of(map(self._whole, seeds)) * (params.best_of // count)
        found = await self._sampler.complete(tokens, self._unstopped(), self._free_decoding, seed)

        def read() -> list[Written]:
            return [self._assembly().whole(one) for one in found[:count]] * (params.best_of // count)

        return read() if self._options.top_logprobs is None else await asyncio.to_thread(read)

    async def stream(self, seed: int | None) -> AsyncGenerator[Written]:
        """One candidate as it is written."""
        tokens = self._prompt.tokens
        if self._template:
            await _load_parser()
            assembly, params, decoding = self._assembly(), self._unstopped(), self._free_decoding
        else:
            assembly, params, decoding = Assembly(self._vocabulary, None, (), True), self._params, self._decoding
        reader = assembly.reader
        if isinstance(reader, ReplyReader) and not reader.may_reason and self._has_no_choice:
            assembly.paused_at = "answer"
        else:
            async with aclosing(self._written(assembly, tokens, params, decoding, seed)) as parts:
                async for part in parts:
                    yield part
        if isinstance(reader, ReplyReader) and assembly.paused_at:
            async with aclosing(self._under_grammar(assembly, reader, seed)) as parts:
                async for part in parts:
                    yield part

    async def _whole(self, seed: int | None) -> Written:
        async with aclosing(self.stream(seed)) as parts:
            return joined([part async for part in parts])

    async def _written(
        self, assembly: Assembly, tokens: list[int], params: GenerationParams, decoding: Decoding, seed: int | None
    ) -> AsyncGenerator[Written]:
        """Leaving the engine's stream early makes it drop the work."""
        async with aclosing(self._sampler.stream(tokens, params, decoding, seed)) as parts:
            async for part in parts:
                yield (written := assembly.take(part))
                if assembly.paused_at or (written.finish_reason and not part.finish_reason):
                    return

    async def _under_grammar(
        self, assembly: Assembly, reader: ReplyReader, seed: int | None
    ) -> AsyncGenerator[Written]:
        is_calling = bool(self._options.must_call) or assembly.paused_at == "call_start"
        opening = self._tool_marks.opening if self._tool_marks and is_calling else ""
        added = self._vocabulary.encode([*_so_far(assembly, reader), Piece(opening, True)])
        if (room := self._params.max_output_tokens - len(added)) < 1:
            yield Written("", [], "length")
            return
        assembly.reader, assembly.pauses_at, assembly.paused_at = CallList() if is_calling else None, (), None
        decoding = self._decoding._replace(json_schema=self._calls_schema) if is_calling else self._decoding
        params = self._unstopped().model_copy(update={"max_output_tokens": room})
        async with aclosing(self._written(assembly, self._prompt.tokens + added, params, decoding, seed)) as parts:
            async for part in parts:
                yield part

    def _assembly(self) -> Assembly:
        reader = ReplyReader(self._template, self._prompt.text, self._tools) if self._template else None
        assembly = Assembly(self._vocabulary, reader, self._params.stopping_words, self._options.parallel_calls)
        assembly.pauses_at = self._pauses_at
        return assembly

    def _unstopped(self) -> GenerationParams:
        return self._params.model_copy(update={"stopping_words": []})

    @property
    def _free_decoding(self) -> Decoding:
        return self._decoding._replace(json_schema=None, special_tokens=True)

    @property
    def _pauses_at(self) -> list[str]:
        answer = ["answer"] if self._options.must_call or self._options.json_schema is not None else []
        return answer + (["call_start"] if self._calls_schema else [])

    @property
    def _has_no_choice(self) -> bool:
        """Whether it is known beforehand which grammar the reply has to follow."""
        return bool(self._options.must_call) or (self._options.json_schema is not None and not self._tools)


def _so_far(assembly: Assembly, reader: ReplyReader) -> list[Piece]:
    """What the model has written, with its reasoning closed."""
    pieces = []
    if marks := reader.marks:
        if assembly.reasoning or reader.starts_in_reasoning:
            opening = "" if reader.starts_in_reasoning else marks.opening
            pieces += [Piece(opening, True), Piece(assembly.reasoning.strip(), False), Piece(marks.closing, True)]
        pieces.append(Piece(marks.before_answer, True))
    return [*pieces, Piece(assembly.answer, False)]


async def _load_parser() -> None:
    if not chat_parsing.cache_info().currsize:
        await asyncio.to_thread(chat_parsing)
