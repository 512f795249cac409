"""Learns facts about files in child processes, and remembers those that later submissions are likely to need."""

import hashlib
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import ParamSpec, TypeVar

from cachetools import LRUCache

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.recipe import Recipe
from modelyard.domain.submissions.submission import Submission
from modelyard.errors import SubmissionError
from modelyard_uploader.calibration.prompts import Prompts
from modelyard_uploader.findings import Description, Findings, Layers, OwnChat, Pair, Tensor, Tokens
from modelyard_uploader.planning.lengths import LONG_TEMPLATE
from modelyard_uploader.resources import Resources
from modelyard_uploader.sources.checkpoint import Adapter, Checkpoint, fingerprint_of
from modelyard_uploader.sources.files import File
from modelyard_uploader.sources.folder import LocalFile, Stamp
from modelyard_uploader.sources.template_files import FoundTemplate, TemplateSource
from modelyard_uploader.subprocesses import tasks
from modelyard_uploader.subprocesses.fork_client import OutOfTime

P = ParamSpec("P")
T = TypeVar("T")
ReadTokenizer = Callable[[], Awaitable[bytes]]

_REMEMBERED_DIGESTS = 100_000
_REMEMBERED_FACTS = 128


class Examiner:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._digests: LRUCache[tuple[str, Stamp], str] = LRUCache(_REMEMBERED_DIGESTS)
        # These are keyed by a hash of what they were read from.
        self._pairs: LRUCache[str, list[Pair] | str] = LRUCache(_REMEMBERED_FACTS)
        self._layers: LRUCache[str, Layers] = LRUCache(_REMEMBERED_FACTS)
        self._tokens: LRUCache[str, Tokens] = LRUCache(_REMEMBERED_FACTS)
        self._equal: LRUCache[str, bool] = LRUCache(_REMEMBERED_FACTS)
        self._chats: LRUCache[str, OwnChat] = LRUCache(_REMEMBERED_FACTS)

    async def examine(self, checkpoint: Checkpoint) -> Findings:
        async with self._resources.scratch() as scratch:
            return await self._run(tasks.examine, checkpoint, scratch)

    async def chat(
        self, template: FoundTemplate, model: Description, submission: Submission, tokenizer: ReadTokenizer
    ) -> OwnChat:
        if not isinstance(template, TemplateSource):
            return OwnChat(unusable_because=template) if template else OwnChat()
        names, kind, kwargs = model.token_names, model.kind, submission.chat_template_kwargs or {}
        key = hashlib.sha256(json.dumps([template, dict(names), kwargs, kind]).encode()).hexdigest()
        if (found := self._chats.get(key)) is None:
            try:
                found = await self._resources.fork_server.run(tasks.read_chat_template, template, names, kwargs, kind)
            except OutOfTime:
                return OwnChat(unusable_because=f"rendering it takes more than {tasks.TEMPLATE_SECONDS} s")
            self._chats[key] = found
        # No text has more tokens than bytes, so most templates need no tokenizer here.
        if len(found.shortest_prompt.encode()) <= LONG_TEMPLATE:
            return found
        count = await self._run(tasks.count_tokens, await tokenizer(), found.shortest_prompt)
        return found.model_copy(update={"own_tokens": count})

    async def prompts(self, tokenizer: bytes, recipe: Recipe, chats: list[Chat | Conversation], length: int) -> Prompts:
        return await self._run(tasks.build_prompts, tokenizer, recipe, chats, length)

    async def pairs(self, adapter: Adapter, config: File) -> list[Pair] | str:
        key = await self.fingerprint([adapter.weights, config])
        if (found := self._pairs.get(key)) is None:
            found = self._pairs[key] = await self._run(tasks.read_pairs, adapter)
        return found

    async def layers(self, config: File) -> Layers:
        key = await self.fingerprint([config])
        if (found := self._layers.get(key)) is None:
            found = self._layers[key] = await self._run(tasks.read_layers, config)
        return found

    async def tokens(self, documents: dict[str, File]) -> Tokens:
        key = await self.fingerprint(list(documents.values()))
        if (found := self._tokens.get(key)) is None:
            async with self._resources.scratch() as scratch:
                found = self._tokens[key] = await self._run(tasks.read_tokens, documents, scratch)
        return found

    async def are_equal(self, checkpoint: Checkpoint, file: int, tensor: Tensor, saved: Tensor) -> bool:
        """Whether a tensor in one of the base's files has the values of one that the adapter has saved."""
        key = await self.fingerprint(checkpoint.files)
        if (found := self._equal.get(key)) is None:
            both = checkpoint.weights[file], tensor, checkpoint.all_weights[-1], saved
            found = self._equal[key] = await self._resources.fork_server.run(tasks.are_equal, *both)
        return found

    async def fingerprint(self, files: Sequence[File]) -> str:
        """A folder states no hashes, so its files are read here, once for as long as they stay unchanged."""
        digests = dict(zip(files, map(self._digest, files), strict=True))
        if unknown := [file for file in files if isinstance(file, LocalFile) and not digests[file]]:
            found = await self._resources.fork_server.run(tasks.hash_files, unknown, self._resources.shards)
            for file, digest in zip(unknown, found, strict=True):
                digests[file] = self._digests[file.name, file.stamp] = digest
        return fingerprint_of(files, [str(digests[file]) for file in files])

    def known_fingerprint(self, files: Sequence[File]) -> str | None:
        """None for a folder that has not been hashed yet."""
        digests = [digest for file in files if (digest := self._digest(file))]
        return fingerprint_of(files, digests) if len(digests) == len(files) else None

    def _digest(self, file: File) -> str | None:
        if isinstance(file, LocalFile):
            # A link to a file that someone else submitted must not get its cached hash without reading it.
            return None if file.escapes else self._digests.get((file.name, file.stamp))
        return file.digest

    async def _run(self, task: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return await self._resources.fork_server.run(task, *args, **kwargs)
        except OutOfTime:
            raise SubmissionError(
                "inspection_too_slow",
                f"Reading config.json, the tokenizer and the headers took over {tasks.EXAMINE_SECONDS} s of CPU time.",
                "Look for a size in config.json that is far too large.",
            ) from None
