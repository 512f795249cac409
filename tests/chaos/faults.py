"""The faults. Each says whether it struck, and has healed by the time it returns."""

import asyncio
import errno
import os
import signal
import time
import uuid
from contextlib import suppress
from functools import partial

import psutil

from modelyard.broker.connection import BrokerError
from modelyard.broker.streams import topology
from tests.chaos.worker import TRAPS
from tests.chaos.world import LEASE
from tests.support.waiting import eventually

MISTYPED_BUCKET = "modelyadr"
_TRAP_PATIENCE = 20
_PRODUCTION = {"kill": 3, "hang": 2, "scale": 2, "replace": 2, "roll_back": 1}
_MALFORMED = (b"", b"{", b"[]", b"\xff\x00", b'{"model_repo": 7}', b'{"artifact": {"address": "../x"}}', b"[" * 9999)


async def kill(world, chance, _):
    chance.choice(world.workers).process.kill()
    return True


async def trap(service, name, action, world, *_):
    order = world.traps / f"{service}.{name}.{action}"
    order.touch()
    deadline = time.monotonic() + _TRAP_PATIENCE
    while order.exists() and time.monotonic() < deadline:
        await asyncio.sleep(0.1)
    with suppress(FileNotFoundError):
        order.unlink()
        return False
    if action == "STOP":
        await asyncio.sleep(0.5)
        stopped = [one.process for one in world.workers if one.service == service and _is_stopped(one.process.pid)]
        # Its job goes to the other worker, and it wakes up believing that it still has it.
        await asyncio.sleep(2 * LEASE)
        for process in stopped:
            process.send_signal(signal.SIGCONT)
    return True


def _is_stopped(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


async def _restart(servers, chance):
    for server in servers:
        server.stop()
    await asyncio.sleep(chance.uniform(0.5, 1.5 * LEASE))
    await asyncio.gather(*(asyncio.to_thread(server.start) for server in servers))
    return True


async def restart_nats(world, chance, _):
    return await _restart(world.servers, chance)


async def lose_leader(world, chance, _):
    with suppress(BrokerError):
        leader = (await world.broker.js.stream_info(topology.EVENTS)).cluster.leader
        if found := [server for server in world.servers if server.launch.name == leader]:
            return await _restart(found, chance)
    return False


async def restart_store(world, chance, _):
    return await _restart([world.minio], chance)


async def upset(which, mode, world, chance, _):
    proxy = getattr(world, f"{which}_proxy")
    await proxy.set(mode)
    if (which, mode) == ("hub", "cut"):
        world.hub.cut(times=2)
    await asyncio.sleep(chance.uniform(1, 1.5 * LEASE))
    await proxy.set(None)
    return True


async def fill_scratch(world, chance, _):
    fillers = [world.scratch_of(one) / "filler" for one in world.workers if one.service == "uploader"]
    is_full = False
    for filler in fillers:
        try:
            # Never beyond its own small disk, which a worker that is just starting has not mounted yet.
            if filler.parent.stat().st_dev != world.scratch.stat().st_dev:
                filler.write_bytes(bytes(2**24))
        except OSError as error:
            is_full |= error.errno == errno.ENOSPC
    await asyncio.sleep(chance.uniform(2, 1.5 * LEASE))
    for filler in fillers:
        with suppress(OSError):
            filler.unlink()
    return is_full


async def fill_home(world, chance, _):
    is_full = await asyncio.to_thread(world.disk.fill)
    await asyncio.sleep(chance.uniform(2, 2 * LEASE))
    world.disk.free()
    return is_full


async def mistype_bucket(world, chance, traffic):
    """The operator restarts the deployers, the reapers and an uploader with it, and corrects it when they say so."""
    workers = [one for one in world.workers if one.service in ("deployer", "reaper")]
    workers.append(chance.choice([one for one in world.workers if one.service == "uploader"]))

    async def is_noticed():
        await asyncio.sleep(0.5)
        found = {one["pid"]: one["problem"] for one in await traffic.call("workers")}
        problems = [found.get(one.process.pid) for one in workers if one.service != "reaper"]
        return all(problem and problem["code"] == "wrong_bucket" for problem in problems)

    for bucket in (MISTYPED_BUCKET, world.settings.s3_bucket):
        for worker in workers:
            worker.environment["MODELYARD_S3_BUCKET"] = bucket
            worker.process.kill()
        if bucket == MISTYPED_BUCKET:
            await eventually(is_noticed, timeout=240)
    return True


async def befall_production(what, _, chance, traffic):
    return await getattr(traffic.production, what)(chance)


async def hand_over(_, chance, traffic):
    return await traffic.hand_over(chance)


async def kill_engine(world, chance, traffic):
    names = {await world.engine_of(name) for name in sorted(traffic.watched)} - {None}
    engines = [pid for name in sorted(names) for pid in world.orders.running(name)]
    with suppress(IndexError, ProcessLookupError):
        os.kill(chance.choice(engines), signal.SIGKILL)
        return True
    return False


async def malform(world, chance, traffic):
    """Under a new id, and as the next event of a submission that is on its way."""
    name, victims = f"bare-{uuid.uuid4().hex[:8]}", sorted(traffic.watched - set(traffic.kept))
    subjects = [f"modelyard.{event}.{name}" for event in ("submitted", "no_such_event")]
    subjects += [f"modelyard.uploaded.orphan-{name}", f"modelyard_battles.{name}", f"modelyard_work.upload.no-{name}"]
    event = chance.choice(
        ["uploaded", "deployed", "checked", "profiled", "failed", "deactivated", "teardown_requested"]
    )
    subjects += [f"modelyard.{event}.{chance.choice(victims)}"] if victims else []
    sent = []
    for subject in subjects:
        with suppress(BrokerError):
            await world.broker.js.publish(subject, chance.choice(_MALFORMED))
            sent.append(subject)
    if subjects[0] in sent:
        traffic.malformed.append(name)
    return bool(sent)


def deck(world, chance, only=None):
    """Every fault that this world can have, shuffled so that the first few are all of different kinds."""
    places = [(service, name) for service, traps in TRAPS.items() for name in traps]
    kinds = {
        "kill -9": [("", kill)] * 6,
        "kill -9 at": [(f"{service} {name}", partial(trap, service, name, "KILL")) for service, name in places],
        "SIGSTOP at": [(f"{service} {name}", partial(trap, service, name, "STOP")) for service, name in places],
        "NATS restart": [("", restart_nats)] * 2,
        "NATS leader lost": [("", lose_leader)] * 3 * (len(world.servers) > 1),
        "store restart": [("", restart_store)],
        "store": [(mode, partial(upset, "store", mode)) for mode in ("away", 429, 503, "cut")],
        "Hub": [(mode, partial(upset, "hub", mode)) for mode in ("away", 429, 503, "cut")],
        "scratch full": [("", fill_scratch)] * 2 * world.has_own_disks,
        "home full": [("", fill_home)] * 2 * world.has_own_disks,
        "bucket mistyped": [("", mistype_bucket)],
        **{
            f"production {what}": [("", partial(befall_production, what))] * count
            for what, count in _PRODUCTION.items()
        },
        "engine killed": [("", kill_engine)] * 3,
        "handover": [("", hand_over)] * 3,
        "malformed events": [("", malform)] * 3,
    }
    cards = [
        (kind, detail, fault) for kind, faults in kinds.items() for detail, fault in faults if only in (None, kind)
    ]
    chance.shuffle(cards)
    firsts = list({card[0]: place for place, card in enumerate(cards)}.values())
    return [cards[place] for place in firsts] + [card for place, card in enumerate(cards) if place not in firsts]
