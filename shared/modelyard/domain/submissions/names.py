"""What a model is called, and which submissions are versions of it. An id says neither, because it is short."""

import posixpath
from pathlib import PurePosixPath

from modelyard.domain.submissions.submission import MAX_NAME_LENGTH, repo_in_url


def folder_name(model_repo: str) -> str | None:
    """The last two parts of a folder's path, because every run of a trainer has a `checkpoint-500`."""
    if not model_repo.startswith("/"):
        return None
    return "/".join(PurePosixPath(repo_key(model_repo)).parts[1:][-2:])[-MAX_NAME_LENGTH:] or None


def repo_key(repo: str) -> str:
    """The same for every spelling of a repo or folder. The Hub ignores case, and a file system does not."""
    if repo.startswith("/"):
        return posixpath.normpath("/" + repo.lstrip("/"))
    return (repo_in_url(repo) or repo).removesuffix("/").casefold()
