"""The list of an artifact's files. It is written last and removed first: without it there is no artifact."""

from pathlib import PurePosixPath

from pydantic import BaseModel, field_validator

MANIFEST_NAME = "modelyard-manifest.json"


def stays_inside(name: str) -> bool:
    """Whether a file of this name, joined to a folder, is inside that folder."""
    return (
        name.isprintable()
        and "\\" not in name
        and not PurePosixPath(name).is_absolute()
        and all(part not in ("", ".", "..") for part in name.split("/"))
    )


class StoredFile(BaseModel, frozen=True):
    name: str
    size: int
    sha256: str

    @field_validator("name")
    @classmethod
    def _stays_inside(cls, name: str) -> str:
        if not stays_inside(name):
            raise ValueError("leaves the artifact's folder")
        return name


class Manifest(BaseModel, frozen=True):
    format: int = 1
    files: list[StoredFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)
