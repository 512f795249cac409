"""Reads the conversations to calibrate on: the first of a developer's dataset, or the bundled ones."""

import hashlib
import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from modelyard.artifacts.evaluation_store import EXAMPLES, EvaluationStore
from modelyard.domain.chat.conversation import Conversation, with_answer
from modelyard.domain.chat.messages import Chat
from modelyard.domain.submissions.events import Submitted
from modelyard.errors import SubmissionError
from modelyard_uploader.planning.calibration import MAX_CONVERSATIONS
from modelyard_uploader.resources import Resources

BUNDLED_FILE = files("modelyard_uploader.calibration") / "bundled.jsonl"
# Rows may have a megabyte each, of which little would be used.
_MAX_CHARACTERS = 32 * 2**20


class Conversations(NamedTuple):
    chats: list[Chat | Conversation]
    """Each with its reference reply, if it has one."""
    digest: str
    owner: str | None
    """None for the bundled ones."""


@cache
def bundled() -> Conversations:
    rows = [json.loads(line) for line in BUNDLED_FILE.read_bytes().splitlines()]
    digest = hashlib.sha256(json.dumps(rows).encode()).hexdigest()
    return Conversations([Conversation(row["messages"]) for row in rows], digest, None)


async def conversations_for(resources: Resources, submitted: Submitted) -> Conversations:
    """A dataset is stored in a shuffled order, so its first blocks are a sample of it."""
    if (name := submitted.calibration) is None:
        return bundled()
    if (dataset := await resources.buckets.datasets.find(submitted.developer_uid, name)) is None:
        raise _missing(f"There is no dataset {name[:80]!r} to calibrate on.")
    store, size = EvaluationStore(resources.store), 0
    chats: list[Chat | Conversation] = []
    for block in range(dataset.blocks):
        if len(chats) >= MAX_CONVERSATIONS or size >= _MAX_CHARACTERS:
            break
        if (examples := await store.read(dataset, EXAMPLES, block)) is None:
            raise _missing(f"The conversations of {name} are gone from the store.")
        for example in examples:
            chats.append(with_answer(example.chat, example.reference) if example.reference else example.chat)
            size += sum(len(turn["content"]) for turn in Conversation.of(chats[-1]).messages)
    return Conversations(chats[:MAX_CONVERSATIONS], dataset.digest, dataset.developer_uid)


def _missing(message: str) -> SubmissionError:
    hint = "Add it with `modelyard datasets add NAME FILE`, or omit `calibration` to use the bundled conversations."
    return SubmissionError("dataset_missing", message, hint)
