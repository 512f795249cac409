"""A team's conversations. Only their description is kept in NATS."""

import re
from datetime import datetime

from pydantic import BaseModel

from modelyard.domain.chat.conversation import Conversation
from modelyard.domain.chat.messages import Chat

BUNDLED = "default"
"""The name of the dataset that comes with Modelyard."""
MAX_ROWS = 100_000
MAX_BYTES = 256 * 2**20
MAX_DATASETS = 1000
"""For each developer."""
NAME_RULE = "1 to 128 letters, digits, dots, dashes and underscores, starting with a letter or a digit"
BLOCK = 16
"""Examples, replies and verdicts are stored in blocks of this many. An evaluation takes the blocks in order."""


class Example(BaseModel, frozen=True):
    row: int
    """Its place in the file, from 1."""
    chat: Conversation | Chat
    reference: str | None = None
    """The reply that the file gives."""


class Dataset(BaseModel, frozen=True):
    name: str
    developer_uid: str
    digest: str
    """The SHA-256 of its examples."""
    rows: int
    """Without those that repeat an earlier row's prompt."""
    references: int
    """How many rows have a reference reply."""
    size: int
    """Of its examples, in bytes."""
    created: datetime

    @property
    def blocks(self) -> int:
        return -(-self.rows // BLOCK)


def is_dataset_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}", name) is not None


def dataset_key(developer_uid: str, name: str) -> str:
    return f"{developer_uid}/{name}"
