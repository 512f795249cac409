"""JetStream's own snapshots of a stream. Unlike a copy of its messages, one keeps their times and its consumers."""

import json
from typing import IO, Any

from nats.aio.client import Client
from nats.js.errors import APIError

from modelyard.errors import OperatorError

Json = dict[str, Any]
_CHUNK = 128 * 1024
_TIMEOUT = 30
# The last chunk is answered once the whole stream has been unpacked.
_UNPACKING_TIMEOUT = 1800


async def ask(client: Client, operation: str, body: Json | None = None, timeout: float = 5) -> Json:
    """For what nats-py has no call for, or whose answer its types would cut down."""
    reply = await client.request(f"$JS.API.{operation}", json.dumps(body).encode() if body else b"", timeout=timeout)
    return _answer(reply.data)


async def save(client: Client, stream: str, file: IO[bytes]) -> Json:
    """Returns what `load` needs besides the file."""
    chunks = await client.subscribe(client.new_inbox())
    asked = {"deliver_subject": chunks.subject, "chunk_size": _CHUNK}
    answer = await ask(client, f"STREAM.SNAPSHOT.{stream}", asked, _TIMEOUT)
    while (chunk := await chunks.next_msg(_TIMEOUT)).data:
        file.write(chunk.data)
        if chunk.reply:
            await client.publish(chunk.reply)
    await chunks.unsubscribe()
    if (status := (chunk.headers or {}).get("Status", "204")) != "204":
        raise OperatorError("backup_failed", f"NATS broke off its snapshot of {stream}, with {status}.", "Try again.")
    return {"config": answer["config"], "state": answer["state"]}


async def load(client: Client, description: Json, file: IO[bytes], replicas: int) -> None:
    """The stream must not exist."""
    config = description["config"] | {"num_replicas": replicas}
    asked = {"config": config, "state": description["state"]}
    subject = (await ask(client, f"STREAM.RESTORE.{config['name']}", asked, _TIMEOUT))["deliver_subject"]
    while chunk := file.read(_CHUNK):
        if refusal := (await client.request(subject, chunk, _TIMEOUT)).data:
            raise OperatorError("backup_failed", f"NATS refused {config['name']}: {refusal.decode(errors='replace')}")
    _answer((await client.request(subject, b"", _UNPACKING_TIMEOUT)).data)


def _answer(data: bytes) -> Json:
    answer: Json = json.loads(data)
    if "error" in answer:
        APIError.from_error(answer["error"])
    return answer
