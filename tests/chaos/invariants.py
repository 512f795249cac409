"""The guarantees, checked against the log, the real processes and the real bucket."""

import asyncio
import hashlib
import sys
from collections import Counter
from contextlib import suppress

import psutil

from modelyard import ModelyardError
from modelyard.broker.buckets import catalog
from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.broker.connection import BrokerError
from modelyard.broker.streams import topology
from modelyard.domain.submissions import events as ev
from modelyard.domain.submissions.ids import resource_name
from modelyard.runtimes.commands import Command
from modelyard.runtimes.local.engine_process import EngineProcess
from tests.chaos import repos
from tests.chaos.traffic import HI
from tests.support.buckets import Buckets

_STRAY = ev.ArtifactRef(address="f" * 40, generation=1)


class Strangers:
    """What the reaper must leave alone: another installation's, and what the log does not know."""

    def __init__(self, world):
        self._store = world.store
        self._keys = [f"another-installation/{_STRAY}/weights", f"{world.store.prefix(_STRAY)}weights", "notes.txt"]
        for key in self._keys:
            world.store.client.put_object(Bucket=world.store.access.bucket, Key=key, Body=b"x")
        self._engines = []
        for installation in ("another-installation", world.broker.installation):
            folder = world.home / "engines" / installation / resource_name("stranger")
            self._engines.append(EngineProcess(folder / "replica-0"))
            self._engines[-1].start(Command([sys.executable, "-c", "import signal; signal.pause()"], {}), "", 0, {})
            (folder / "submission").write_text("stranger")

    def missing(self):
        gone = [f"the engine in {engine.folder}" for engine in self._engines if not engine.is_running]
        return [f"4: {thing} was removed" for thing in (*gone, *set(self._keys) - set(keys_in(self._store)))]


def keys_in(store):
    pages = store.client.get_paginator("list_objects_v2").paginate(Bucket=store.access.bucket)
    return [one["Key"] for page in pages for one in page.get("Contents", [])]


async def watch_artifacts(world, traffic, violations):
    """All along: whatever a live submission was given is there."""
    while True:
        for name in sorted(traffic.watched):
            with suppress(BrokerError, ModelyardError):
                if (uploaded := (await world.broker.events.state(name)).get(ev.Uploaded)) is None:
                    continue
                is_whole = all([await asyncio.to_thread(_is_whole, world.store, ref) for ref in uploaded.artifacts])
                # Its state is read last, so it was live for all of that look.
                if not is_whole and (await world.broker.events.state(name)).live:
                    violations.add(f"3: {name} is live, and its artifact is not whole")
        await asyncio.sleep(2)


def _is_whole(store, ref):
    manifest, sizes = store.manifest(ref), store.files(ref)
    return manifest and all(sizes.get(file.name) == file.size for file in manifest.files)


async def states_in(broker):
    info = await broker.js.stream_info(topology.EVENTS, subjects_filter="modelyard.submitted.*")
    names = [subject.rpartition(".")[2] for subject in info.state.subjects or {}]
    return {name: await broker.events.state(name) for name in names}


async def check(world, traffic, strangers):
    states = await states_in(world.broker)
    live = {name: state for name, state in states.items() if state.live}
    expected = {*traffic.accepted, *traffic.malformed}
    found = [f"1: {name} was accepted, and is not in the log" for name in expected - set(states)]
    found += [f"1: {name} is in the log, and nobody was told" for name in set(states) - expected if "bare" not in name]
    for name, state in states.items():
        failed, repo = state.get(ev.Failed), traffic.accepted.get(name)
        if state.status in ("pending", "inactive") or (state.due and state.status != "failed"):
            found.append(f"1: {name} is still {state.status}, with {state.due} due")
        elif state.get(ev.TeardownRequested) and state.status != "torndown":
            found.append(f"1: {name} was never torn down")
        if failed and failed.code == "artifact_missing":
            found.append(f"3: {name}: {failed.message}")
        if failed and failed.stage == "restore" and state.get(ev.Checked):
            found.append(f"6: {name} had passed its check, and failed: {failed.message}")
        if repo in repos.DOOMED and state.get(ev.Uploaded):
            found.append(f"5: {name} should have been refused")
    for name, state in live.items():
        found += await _serves(world, traffic, name, state)
    found += [f"2: {thing} is left" for thing in await _remains(world, live)]
    found += await _of_engines(world, states)
    found += await asyncio.to_thread(strangers.missing)
    buckets = (await asyncio.to_thread(world.store.client.list_buckets))["Buckets"]
    found += [f"2: the bucket {one['Name']} was made" for one in buckets if one["Name"] != world.settings.s3_bucket]
    return found + (["5: code from a repo has run"] if (world.folder / "canary").exists() else [])


async def _serves(world, traffic, name, state):
    try:
        await traffic.note_reply(await traffic.call("chat", name, HI))
    except ModelyardError as error:
        return [f"1: {name} is {state.status}, and takes no chat: {error}"]
    return [line for ref in state.require(ev.Uploaded).artifacts for line in await _is_intact(world, name, ref)]


async def _is_intact(world, name, ref):
    manifest = await asyncio.to_thread(world.store.manifest, ref)
    if manifest is None:
        return [f"3: {name} is served without a manifest"]
    bodies = {file: await asyncio.to_thread(world.store.get, ref, file.name) or b"" for file in manifest.files}
    wrong = [file.name for file, body in bodies.items() if hashlib.sha256(body).hexdigest() != file.sha256]
    return [f"3: {name}'s {file} does not have its hash" for file in wrong]


async def _remains(world, live):
    """Everything that belongs to no live submission."""
    broker, store = world.broker, world.store
    used = {ref for state in live.values() if (up := state.get(ev.Uploaded)) for ref in up.artifacts}
    prefixes = tuple(store.prefix(ref) for ref in (*used, _STRAY))
    keys = await asyncio.to_thread(keys_in, store)
    ours = [key for key in keys if key.startswith(store.installation) and "/probe/" not in key]
    things = [f"the object {key}" for key in ours if not key.startswith(prefixes)]
    things += [f"the open upload {upload.key}" for upload in await asyncio.to_thread(store.open_uploads)]
    copies = {f"{ref.address}-{ref.generation}" for ref in used}
    things += [f"the copy {folder.name}" for folder in world.home.glob("cache/*/*") if folder.name not in copies]
    scratches = [world.scratch_of(worker) for worker in world.workers if worker.service == "uploader"]
    things += [f"the scratch folder {job.name}" for folder in scratches for job in folder.glob("job-*") if job.is_dir()]

    ledger = await Buckets(broker).ledger.get(SINGLE_ROW)
    owners = [("the engine", name) for name in _engines(world)]
    owners += [("the folder", file.read_text()) for file in world.home.glob("engines/*/*/submission")]
    owners += [("the room", entry.engine_id) for entry in (ledger.reservations if ledger else [])]
    rows = await Buckets(broker).engines.items()
    # An engine belongs to its users, whatever has become of the submission that it is named after.
    owners = [(thing, name) for thing, name in owners if name not in rows]
    owners += [(f"a place on {row.engine_id}", user) for row in rows.values() for user in row.user_ids]
    owners += [
        ("a use", user) for entry in (await Buckets(broker).artifacts.entries()).values() for user in entry.users
    ]
    owners += [(f"the {stage} claim", name) for stage, name in await Buckets(broker).claims.all()]
    for spec in (catalog.ENDPOINTS, catalog.CONDITIONS, catalog.OVERRIDES, catalog.LAST_USE):
        owners += [(f"a row in {spec.name}", name) for name in await broker.bucket(spec).items()]
    things += [f"{thing} of {name}" for thing, name in owners if name not in live and name != "stranger"]
    tokens = set(await Buckets(broker).tokens.items()) - {
        state.require(ev.Submitted).request_id for state in live.values()
    }
    return things + [f"the Hub token {request_id}" for request_id in tokens]


async def _of_engines(world, states):
    buckets, found = Buckets(world.broker), []
    rows, ledger = await buckets.engines.items(), await buckets.ledger.get(SINGLE_ROW)
    running = set(_engines(world))
    for name, row in rows.items():
        if row.phase == "asleep" and (name in running or ledger.find(name)):
            found.append(f"2: the engine {name} sleeps, and holds room")
        if len(row.users) > 1 and any(states[user].require(ev.Submitted).dedicated for user in row.user_ids):
            found.append(f"3: the engine {name} is dedicated, and has the users {row.user_ids}")
    places = Counter(user for row in rows.values() for user in row.user_ids)
    found += [f"2: {name} is on {count} engines" for name, count in places.items() if count > 1]
    parts, whole = [
        sum(cost.total().engine_seconds for cost in (await bucket.items()).values())
        for bucket in (buckets.costs, buckets.engine_costs)
    ]
    if not rows and abs(parts - whole) > 0.001:
        found.append(f"2: the submissions cost {parts} s, and their engines {whole} s")
    return found


def _engines(world):
    """By the process table, not by what the runtime has noted."""
    for process in psutil.process_iter(["cmdline"]):
        words = process.info["cmdline"] or []
        if str(world.orders.folder) in words and "--served-model-name" in words:
            yield words[words.index("--served-model-name") + 1]
