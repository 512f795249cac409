"""Copies of stored artifacts on this machine, for engines to load."""

import asyncio
import re
import shutil
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from modelyard.artifacts.manifest import MANIFEST_NAME, Manifest, StoredFile
from modelyard.artifacts.store import Store
from modelyard.domain.submissions.events import ArtifactRef
from modelyard.system.file_locks import locked
from modelyard.system.metrics import BYTES

_FILES_AT_ONCE = 4


class _Abandoned(Exception):
    pass


def files_of(ref: ArtifactRef) -> Path:
    """The path of an artifact's files, relative to the cache's root."""
    return Path(f"{ref.address}-{ref.generation}", "files")


class Cache:
    def __init__(self, root: Path, store: Store) -> None:
        self._root = root
        self._store = store

    @classmethod
    def in_home(cls, home: Path, store: Store) -> "Cache":
        return cls(home / "cache" / store.installation, store)

    def has(self, ref: ArtifactRef, name: str) -> bool:
        return (self._root / files_of(ref) / name).exists()

    def read(self, ref: ArtifactRef, name: str) -> bytes:
        """One file: from the copy if there is one, or else from the store."""
        with suppress(FileNotFoundError):
            return (self._root / files_of(ref) / name).read_bytes()
        if (body := self._store.get(ref, name)) is None:
            raise self._store.missing(ref, name)
        return body

    def whole_copy(self, ref: ArtifactRef) -> Path | None:
        """The folder that an earlier `fetch` completed, if all of it is still there. The store is not asked."""
        folder = self._root / files_of(ref)
        with suppress(OSError, ValueError):
            manifest = Manifest.model_validate_json((self._folder(ref) / MANIFEST_NAME).read_bytes())
            return folder if all((folder / file.name).stat().st_size == file.size for file in manifest.files) else None
        return None

    def artifacts(self) -> list[ArtifactRef]:
        names = (re.fullmatch(r"([0-9a-f]{16,64})-([1-9]\d*)", folder.name) for folder in self._root.glob("*"))
        return [ArtifactRef(address=name[1], generation=int(name[2])) for name in names if name]

    def evict(self, ref: ArtifactRef) -> None:
        shutil.rmtree(self._folder(ref), ignore_errors=True)

    async def fetch(self, ref: ArtifactRef, on_bytes: Callable[[int, int], None]) -> Path:
        """The folder of a whole copy. Files that are there already are not fetched again."""
        abandoned = threading.Event()
        copying = asyncio.create_task(asyncio.to_thread(self._copy, ref, on_bytes, abandoned))
        try:
            return await asyncio.shield(copying)
        finally:
            abandoned.set()
            await asyncio.gather(copying, return_exceptions=True)

    def _folder(self, ref: ArtifactRef) -> Path:
        return self._root / files_of(ref).parent

    def _copy(self, ref: ArtifactRef, on_bytes: Callable[[int, int], None], abandoned: threading.Event) -> Path:
        # Read the manifest from the store even if every file is cached: the artifact may have been deleted.
        manifest = self._store.require_manifest(ref)
        folder, counting, done = self._folder(ref), threading.Lock(), 0

        def count(more: int) -> None:
            nonlocal done
            if abandoned.is_set():
                raise _Abandoned
            with counting:
                done += more
                on_bytes(done, manifest.size)

        def copy(file: StoredFile) -> None:
            target = self._root / files_of(ref) / file.name
            if target.exists() and target.stat().st_size == file.size:
                return count(file.size)
            count(0)
            draft = folder / "drafts" / file.name
            for path in (target, draft):
                path.parent.mkdir(parents=True, exist_ok=True)
            self._store.download(ref, file, draft, count)
            draft.rename(target)
            BYTES.labels("fetched").inc(file.size)
            return None

        with ExitStack() as held:
            # Two submissions of one artifact share the copy.
            while True:
                try:
                    held.enter_context(locked(folder / "lock", wait=False))
                    break
                except BlockingIOError:
                    if abandoned.wait(0.1):
                        raise _Abandoned from None
            shutil.rmtree(folder / "drafts", ignore_errors=True)
            with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
                list(pool.map(copy, manifest.files))
            if not self.whole_copy(ref):
                (folder / MANIFEST_NAME).write_text(manifest.model_dump_json())
        return self._root / files_of(ref)
