"""Submit a model with nothing but a NATS client, and wait for the outcome.

eval "$(modelyard env)"
python examples/publish_event.py my-first-try '{"model_repo": "HuggingFaceTB/SmolLM2-135M-Instruct"}'
"""

import asyncio
import os
import sys

import nats
from nats.js.errors import APIError


async def main(submission_id: str, body: str) -> int:
    async with await nats.connect(os.environ["MODELYARD_NATS_URL"]) as connection:
        js = connection.jetstream()
        try:
            # Through JetStream, which says whether the event was stored. A plain publish says nothing either way.
            await js.publish(f"modelyard.submitted.{submission_id}", body.encode())
        except APIError as refusal:
            print(f"Not stored; is the id {submission_id} taken? {refusal.description}", file=sys.stderr)
            return 2
        events = await js.subscribe(f"modelyard.*.{submission_id}", ordered_consumer=True)
        while True:
            message = await events.next_msg(timeout=None)
            event = message.subject.split(".")[1]
            print(event, message.data.decode(), flush=True)
            if event in ("checked", "failed", "deactivated", "teardown_requested"):
                return 0 if event == "checked" else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
