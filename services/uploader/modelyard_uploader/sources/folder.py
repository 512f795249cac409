"""A model in a folder of the uploader's machine."""

import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from modelyard.errors import SubmissionError, TransientError
from modelyard_uploader.sources.files import CHUNK, File
from modelyard_uploader.sources.selection import MAX_FILES, Listing, too_many_files

Stamp = tuple[int, int, int, int, int]
"""A file's contents are unchanged as long as its stamp is unchanged."""


@dataclass(frozen=True)
class LocalFile:
    name: str
    size: int
    path: Path
    stamp: Stamp
    escapes: bool = False
    digest: None = None

    def chunks(
        self, start: int = 0, end: int | None = None, *, patient: bool = False, connections: int = 1
    ) -> Iterator[bytes]:
        if self.escapes:
            hint = "Replace the symbolic link with the file itself."
            raise SubmissionError("unsafe_file_name", f"{self.name} is a link that leaves the allowed folders.", hint)
        end = self.size if end is None else end
        try:
            with open(os.open(self.path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:  # noqa: PTH123
                # Also before reading: the path may have been made a link to elsewhere since it was checked.
                self._require_unchanged(file.fileno())
                file.seek(start)
                for offset in range(start, end, CHUNK):
                    chunk = file.read(min(CHUNK, end - offset))
                    self._require_unchanged(file.fileno())
                    yield chunk
        except FileNotFoundError:
            raise self._changed() from None
        except PermissionError:
            raise _unreadable(self.name) from None

    def _require_unchanged(self, descriptor: int) -> None:
        if _stamp(os.fstat(descriptor)) != self.stamp:
            raise self._changed()

    def _changed(self) -> TransientError:
        hint = "Submit the folder again after all writes to it have finished."
        return TransientError("folder_changed", f"{self.name} changed while it was being read.", hint)


@dataclass(frozen=True)
class Folder:
    label: str
    path: Path
    roots: tuple[Path, ...] | None
    """What may be read; None is everything."""
    commit: None = None
    private: bool = True

    @classmethod
    def open(cls, name: str, roots: list[Path] | None) -> "Folder":
        allowed = None if roots is None else tuple(root.expanduser().resolve() for root in roots)
        folder = cls(name, Path(os.path.realpath(name)), allowed)
        # Check this first, so that the error does not reveal which paths exist.
        if not folder._allows(folder.path):
            raise SubmissionError(
                "folder_not_allowed",
                f"{name} is not under a folder that submissions may be read from.",
                "Ask the operator to add it to MODELYARD_LOCAL_ROOTS, or push the model to the Hub.",
            )
        if not os.path.isdir(folder.path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
            hint = "Name the folder that holds config.json. It has to be on the uploader's machine."
            raise SubmissionError("folder_not_found", f"{name} is not a folder.", hint)
        return folder

    def listing(self, inside: str = "") -> Listing:
        files: dict[str, File] = {}
        folders: list[str] = []
        try:
            for count, entry in enumerate((self.path / inside).iterdir()):
                if count >= MAX_FILES:
                    raise too_many_files(self.label)
                name, path = str(entry.relative_to(self.path)), Path(os.path.realpath(entry))
                try:
                    status = path.stat()
                except OSError:
                    continue
                if stat.S_ISDIR(status.st_mode):
                    folders.append(name)
                elif stat.S_ISREG(status.st_mode):
                    files[name] = LocalFile(name, status.st_size, path, _stamp(status), not self._allows(path))
        except PermissionError:
            raise _unreadable(self.label) from None
        return Listing(files, folders)

    def _allows(self, path: Path) -> bool:
        return self.roots is None or any(path.is_relative_to(root) for root in self.roots)


def _stamp(status: os.stat_result) -> Stamp:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _unreadable(name: str) -> SubmissionError:
    hint = "Give read permission to the user that the uploader runs as."
    return SubmissionError("folder_not_allowed", f"The uploader has no permission to read {name}.", hint)
