"""The checks of `modelyard doctor`. Each returns what it found, or raises an error that names the fix."""

import asyncio
import os
import shutil
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import NamedTuple

from modelyard import Client, ModelyardError
from modelyard.domain.engines.sizing import GIB, format_bytes
from modelyard.errors import OperatorError
from modelyard.settings import Settings, load_settings
from modelyard.settings.home import Home
from modelyard_cli import extras
from modelyard_cli.stack import programs
from modelyard_cli.stack.servers import nats_version

# An autoscaler may scale these services to zero while they have no work.
_SCALED_TO_ZERO = ("uploader", "checker", "evaluator")


class Finding(NamedTuple):
    check: str
    ok: bool
    detail: str
    fix: str = ""


def examine() -> list[Finding]:
    findings = [_try("settings", lambda: f"valid; the home is {load_settings().home}")]
    if not findings[0].ok:
        return findings
    settings = load_settings()
    if settings.url is None:
        findings.append(_try("packages", _packages))
        if findings[-1].ok:
            checks = {"disk": _disk, "NATS": _nats, "S3": _s3, "engine": _engine, "Hub": _hub}
            findings += [_try(name, check, settings) for name, check in checks.items()]
    return [*findings, _try("stack", _stack, settings)]


def _try(name: str, check: Callable[..., str], *arguments: Settings) -> Finding:
    try:
        return Finding(name, True, check(*arguments))
    except ModelyardError as error:
        return Finding(name, False, error.message, error.hint)


def _packages() -> str:
    extras.require("local")
    return "modelyard[local] is installed"


def _disk(settings: Settings) -> str:
    folder = next(folder for folder in (settings.home, *settings.home.parents) if folder.exists())
    free = shutil.disk_usage(folder).free
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise OperatorError("disk_full", f"{folder} is not writable.", "Set MODELYARD_HOME to a writable folder.")
    if free < 2 * GIB:
        hint = "Free some disk space, or set MODELYARD_HOME to a larger disk."
        raise OperatorError("disk_full", f"Only {format_bytes(free)} of disk space is free.", hint)
    return f"{format_bytes(free)} free; a served model takes twice its stored size"


def _nats(settings: Settings) -> str:
    if settings.nats_url:
        return asyncio.run(_ask_nats(settings))
    program = programs.obtain(programs.NATS, settings)
    version = nats_version(program)
    if version < (2, 9):
        raise OperatorError("program_missing", f"{program} is older than 2.9.", programs.how_to_get(programs.NATS))
    caveat = "; before 2.10 a power cut can lose the last two minutes of events" if version < (2, 10) else ""
    return f"{program} {'.'.join(map(str, version))}{caveat}"


async def _ask_nats(settings: Settings) -> str:
    import nats
    from faststream.nats.security import parse_security

    from modelyard.broker.connection_options import ConnectionOptions, connection_error
    from modelyard.broker.streams.topology import jetstream_error

    access = ConnectionOptions(settings)
    causes: list[Exception] = []

    async def note(error: Exception) -> None:
        causes.append(error)

    def most_specific(otherwise: OperatorError) -> OperatorError:
        """Prefer an authentication error, which may first appear as a lost connection or a timeout."""
        return next((fault for fault in map(connection_error, causes) if fault.code == "broker_denied"), otherwise)

    options = {"max_reconnect_attempts": 1, "reconnect_time_wait": 0.1, **parse_security(access.security)}
    try:
        client = await asyncio.wait_for(nats.connect(access.servers, error_cb=note, **options), 10)
    except (nats.errors.Error, OSError) as error:
        raise most_specific(connection_error((causes or [error])[0])) from None
    async with client:
        try:
            await client.jetstream().account_info()
        except nats.errors.Error as error:
            raise most_specific(jetstream_error(error)) from None
        version = client.connected_server_version
        return f"answers, with JetStream; version {version.major}.{version.minor}.{version.patch}"


def _s3(settings: Settings) -> str:
    from modelyard.artifacts.probe import probe
    from modelyard.artifacts.s3 import S3Access

    if settings.s3_endpoint is None:
        return str(programs.obtain(programs.MINIO, settings))
    access = probe(S3Access.of(settings), "doctor", write=True, multipart=True)
    where = f"{access.bucket!r}, in {access.region}, with {access.addressing} addressing"
    return f"put, get, list, delete and multipart uploads work in {where}"


def _engine(settings: Settings) -> str:
    from modelyard.runtimes.local.devices import local_hardware, unusable_gpus

    hardware = local_hardware(settings)
    first = hardware.devices[0]
    devices = ", ".join(f"{device.name} ({format_bytes(device.memory)})" for device in hardware.devices)
    found = f"{hardware.engine} on {devices}" + (f", with driver {first.driver}" if first.driver else "")
    if hardware.engine == "builtin" and first.is_gpu:
        found += "; the `gpu` extra installs vLLM, which is much faster there"
    return found + "".join(f"; not used: {one.message.removesuffix('.')}" for one in unusable_gpus(settings))


def _hub(_: Settings) -> str:
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co")
    try:
        urllib.request.urlopen(urllib.request.Request(endpoint, method="HEAD"), timeout=10).close()
    except urllib.error.HTTPError as answer:
        answer.close()
    except (OSError, ValueError) as error:
        hint = "Check the network, any proxy and HF_ENDPOINT. Local folders work without the Hub."
        raise OperatorError("hub_unreachable", f"{endpoint} does not answer: {error}", hint) from None
    return f"{endpoint} answers"


def _stack(settings: Settings) -> str:
    if settings.url is None and Home(settings.home).stack_url() is None:
        return "not running; `modelyard up` starts it"
    client = Client()
    workers = client.workers()
    for worker in workers:
        if problem := worker["problem"]:
            message = f"The {worker['service']} takes no work. {problem['message']}"
            raise OperatorError(problem["code"], message, problem["hint"])
    counts = {name: sum(worker["service"] == name for worker in workers) for name in extras.SERVICES}
    for name in (name for name, count in counts.items() if not count):
        may_be_zero = settings.url is not None and name in _SCALED_TO_ZERO
        if not may_be_zero or _is_awaited(client, name):
            hint = f"Run `modelyard serve {name}`, or on a cluster check the {name}'s pods."
            raise OperatorError("service_unavailable", f"No {name} is running.", hint)
    return f"{client.url}: " + ", ".join(f"{count} {name}" for name, count in counts.items())


def _is_awaited(client: Client, service: str) -> bool:
    if service == "evaluator":
        waiting = (record["progress"] for record in client.records(status="deployed"))
        if any(progress and progress["worker_stage"] == "fidelity" for progress in waiting):
            return True
        return any(client.evaluations(status=status, limit=1) for status in ("pending", "running"))
    return any(record["stage"] == "queued" for record in client.records(status="pending"))
