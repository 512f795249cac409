"""Runs beside the engine in a pod, and copies adapters from the store into their shared volume when the deployer asks.

python -m modelyard.artifacts.adapter_server INSTALLATION FOLDER HOST PORT ENGINE_URL
"""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

import aiohttp
from aiohttp import web
from pydantic import ValidationError

from modelyard.artifacts.cache import Cache
from modelyard.artifacts.s3 import S3Access
from modelyard.artifacts.store import Store
from modelyard.domain.problem import Problem
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.errors import ModelyardError, OperatorError, SubmissionError, TransientError
from modelyard.settings import load_settings
from modelyard.system.retry import as_modelyard_error

ROUTE = "/adapters"
ERRORS: dict[int, type[ModelyardError]] = {422: SubmissionError, 424: OperatorError, 503: TransientError}
"""The status of an answer says whose fault a failure is."""
_CLEAN_INTERVAL = 60


class AdapterServer:
    def __init__(self, store: Store, folder: Path, engine_url: str) -> None:
        self._store = store
        self._cache = Cache(folder, store)
        self._engine_url = engine_url
        self._has_fetched = asyncio.Event()

    async def serve(self, host: str, port: int) -> None:
        app = web.Application()
        app.router.add_post(ROUTE, self._answer)
        runner = web.AppRunner(app)
        await runner.setup()
        await web.TCPSite(runner, host, port).start()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_fetched.wait(), _CLEAN_INTERVAL)
            self._has_fetched.clear()
            try:
                await self._clean()
            except Exception as failure:
                print(f"Old copies stay for now. {type(failure).__name__}: {failure}", file=sys.stderr)

    async def _answer(self, request: web.Request) -> web.Response:
        try:
            ref = ArtifactRef.model_validate_json(await request.read())
        except ValidationError:
            return web.Response(status=400, text="The body should be an artifact's address and generation.")
        try:
            # A whole copy needs no store, so an engine that restarts during an outage gets its adapters back.
            folder = self._cache.whole_copy(ref) or await self._fetch(ref)
        except Exception as failure:
            error = as_modelyard_error(failure)
            if isinstance(failure, PermissionError):
                error = OperatorError("engine_store_failed", str(failure))
            print(f"{error.code}: {error.message}", file=sys.stderr)
            status = next(status for status, kind in ERRORS.items() if isinstance(error, kind))
            return web.json_response(Problem.of(error).model_dump(), status=status)
        return web.json_response({"folder": str(folder)})

    async def _fetch(self, ref: ArtifactRef) -> Path:
        await self._find_addressing()
        try:
            return await self._cache.fetch(ref, lambda done, total: None)
        finally:
            self._has_fetched.set()

    async def _clean(self) -> None:
        """vLLM reads an adapter's files again whenever it swaps the adapter in, so those of a loaded one stay."""
        if not (copies := self._cache.artifacts()):
            return
        async with aiohttp.request("GET", f"{self._engine_url}/v1/models", raise_for_status=True) as answer:
            loaded = [model["id"] for model in (await answer.json())["data"]]
        await self._find_addressing()
        for ref in copies:
            is_loaded = any(name.endswith(f"{ref.address}-{ref.generation}") for name in loaded)
            if not is_loaded and await asyncio.to_thread(self._store.manifest, ref) is None:
                await asyncio.to_thread(self._cache.evict, ref)

    async def _find_addressing(self) -> None:
        if self._store.access.addressing is None:
            await asyncio.to_thread(self._store.probe, write=False)


def main(installation: str, folder: str, host: str, port: str, engine_url: str) -> None:
    store = Store(S3Access.of(load_settings()), installation)
    asyncio.run(AdapterServer(store, Path(folder), engine_url).serve(host, int(port)))


if __name__ == "__main__":
    main(*sys.argv[1:])
