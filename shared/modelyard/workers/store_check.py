"""Probes the store, and refuses one that is not where this installation's artifacts are."""

import asyncio
from urllib.parse import urlsplit

from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import Store
from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.connection import Broker
from modelyard.domain.submissions.events import Uploaded
from modelyard.errors import OperatorError


async def check_store(store: Store, broker: Broker, *, write: bool, multipart: bool = False) -> None:
    """Nothing is created until the bucket is known to be the right one."""
    installations, here = broker.bucket(catalog.INSTALLATION), _location_of(store.access)
    installation = await installations.get(SINGLE_ROW)
    known = installation.store if installation else None
    if known != here:
        await asyncio.to_thread(store.probe, write=False)
        await _require_artifacts(store, broker, known)
    await asyncio.to_thread(store.probe, write=write, multipart=multipart)
    if write and known != here:
        await installations.change(SINGLE_ROW, lambda old: old and old.model_copy(update={"store": here}))


async def _require_artifacts(store: Store, broker: Broker, known: str | None) -> None:
    """A bucket that has any of the artifacts is a copy of the right one. Without artifacts, any bucket is right."""
    entries = {
        key: row for key, row in (await broker.bucket(catalog.ARTIFACTS).items()).items() if row.state == "ready"
    }
    if not entries or not (await asyncio.to_thread(store.addresses)).isdisjoint(entries):
        return
    if known is None:
        # An installation from before the location was recorded. Its events name the bucket, but not the endpoint.
        users = [
            await broker.events.state(name) for row in entries.values() for name in (*row.users, row.builder) if name
        ]
        buckets = {urlsplit(up.artifact_uri).netloc for state in users if (up := state.get(Uploaded))}
        known = f"bucket {min(buckets)!r}" if buckets and store.access.bucket not in buckets else None
    if known:
        raise OperatorError(
            "wrong_bucket",
            f"This installation's artifacts are in {known}, and {_location_of(store.access)} has none of them.",
            f"Correct MODELYARD_S3_BUCKET and MODELYARD_S3_ENDPOINT. To move, first copy {store.installation}/ there.",
        )


def _location_of(access: S3Access) -> str:
    endpoint = urlsplit(access.endpoint or "")
    # The one-machine stack's own store gets a new port at each start.
    host = "this machine" if endpoint.hostname == "127.0.0.1" else endpoint.netloc.rpartition("@")[2] or "AWS"
    return f"bucket {access.bucket!r} on {host}"
