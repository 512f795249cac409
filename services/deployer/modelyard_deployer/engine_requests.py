"""Answers an admin's requests about one engine: what it runs on and uses, and that it should sleep now."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

from nats.aio.msg import Msg

from modelyard import __version__
from modelyard.broker.connection import Broker
from modelyard.broker.rpc.engines import EngineReport, EngineRequest
from modelyard.domain.engines.engine import Engine
from modelyard.domain.problem import Problem
from modelyard.errors import ModelyardError
from modelyard.runtimes.runtime import Runtime
from modelyard_deployer.buckets import Buckets
from modelyard_deployer.capacity import Capacity
from modelyard_deployer.sleeping.sleeper import Sleeper

_PACKAGES = ("torch", "transformers", "llmcompressor")


class EngineRequests:
    def __init__(
        self, broker: Broker, buckets: Buckets, runtime: Runtime, capacity: Capacity, sleeper: Sleeper
    ) -> None:
        self._broker = broker
        self._buckets = buckets
        self._runtime = runtime
        self._capacity = capacity
        self._sleeper = sleeper

    async def answer(self, message: Msg) -> None:
        answer: EngineReport | Problem
        try:
            answer = await self._handle(EngineRequest.model_validate_json(message.data))
        except ModelyardError as error:
            answer = Problem.of(error)
        await message.respond(answer.model_dump_json().encode())

    async def _handle(self, request: EngineRequest) -> EngineReport:
        engine = await self._buckets.engines.get(request.engine_id)
        if engine is None or engine.phase == "condemned":
            raise ModelyardError("not_found", f"There is no engine {request.engine_id!r}.", "See `modelyard engines`.")
        await self._capacity.require_hardware()
        report = await self._report(engine)
        if request.sleep:
            await self._sleeper.sleep_now(engine)
        return report

    async def _report(self, engine: Engine) -> EngineReport:
        name, report = engine.engine_id, EngineReport(runtime=self._runtime.name, versions=self._versions())
        reservation = await self._capacity.reservation(name)
        if not (reservation and reservation.placed and engine.answered):
            return report
        devices = self._capacity.spec(engine, reservation).replicas[0]
        used = await self._runtime.memory_used(name, engine.answered[0], on_gpu=devices[0].is_gpu)
        reserved = reservation.need.memory * reservation.need.devices
        return report.model_copy(update={"devices": devices, "reserved_bytes": reserved, "used_bytes": used})

    def _versions(self) -> dict[str, str]:
        nats = self._broker.client.connected_server_version
        found = {
            "Modelyard": __version__,
            "system": platform.platform(),
            "Python": platform.python_version(),
            "NATS": f"{nats.major}.{nats.minor}.{nats.patch}",
        }
        for package in _PACKAGES:
            with suppress(PackageNotFoundError):
                found[package] = version(package)
        return found
