"""Submission ids, and the names that are derived from them."""

import hashlib
import re
from pathlib import PurePosixPath

ID_PATTERN = "[a-z0-9_-]{1,64}"
_MAX_LENGTH = 32
SHORTEST_NAME = 14


def is_valid_id(text: str) -> bool:
    return re.fullmatch(ID_PATTERN, text) is not None


def checked_alias(name: str) -> str:
    """An alias that ends like a version could be hidden by the id of a later submission."""
    if not is_valid_id(name) or name in ("default", "logprob") or re.search(r"_v[0-9]+$", name):
        raise ValueError(f"should match {ID_PATTERN} (such as prod), not end like _v1, and not be default or logprob")
    return name


def submission_id(model_repo: str, version: int) -> str:
    # A folder goes by its last part: the whole path would fill the id, and start it with a dash.
    name = f"local/{PurePosixPath(model_repo).name}" if model_repo.startswith("/") else model_repo
    slug = re.sub("[^a-z0-9]", "-", name.lower())
    suffix = f"_v{version}"
    if len(slug + suffix) > _MAX_LENGTH:
        suffix = f"_{int(hashlib.sha256(model_repo.encode()).hexdigest(), 16) % 100_000}{suffix}"
    return slug[: _MAX_LENGTH - len(suffix)] + suffix


def version_of(some_id: str, model_repo: str, *, imported: bool = False) -> int | None:
    """The N for which `some_id` is version N of this repo, or None. Imported ids were shortened differently."""
    match = re.search(r"_v([1-9][0-9]{0,8})$", some_id)
    return int(match[1]) if match and (imported or submission_id(model_repo, int(match[1])) == some_id) else None


def resource_name(some_id: str, longest: int = 33) -> str:
    """A DNS label of at most 33 characters. The hash keeps `a_b` from `a-b`, and long ids from each other."""
    readable = re.sub("[^a-z0-9]+", "-", some_id)[: min(18, max(longest - SHORTEST_NAME - 1, 0))].strip("-")
    return "-".join(filter(None, ("m", readable, hashlib.sha256(some_id.encode()).hexdigest()[:12])))
