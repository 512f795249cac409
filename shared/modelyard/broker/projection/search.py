"""A submission as the texts in which searches and tag filters look, and what they look for. Pure.

Each value stands between two newlines, which no value can hold. So a whole value can be asked for as well as a part.
"""

from collections.abc import Iterable

from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import repo_in_url
from modelyard.domain.submissions.tags import TagFilter, tag_texts


def words_of(state: State) -> str:
    values: list[str | None] = [state.submission_id]
    if submitted := state.get(Submitted):
        base_repo = (state.get(Uploaded) or submitted).base_repo or submitted.base_repo
        values += [submitted.model_repo, base_repo, submitted.model_name, submitted.developer_uid]
        values += tag_texts(submitted.tags)
    return _as_lines(filter(None, values)).casefold()


def search_terms(search: str) -> list[str]:
    """All must be found, in any order. A Hub URL stands for exactly its repo."""
    return [_as_lines([repo]) if (repo := repo_in_url(word)) else word for word in search.casefold().split()]


def tags_of(submitted: Submitted) -> str:
    return _as_lines(f"{key}={value}" for key, value in (submitted.tags or {}).items())


def tag_term(wanted: TagFilter) -> str:
    return f"\n{wanted.key}=" if wanted.value is None else f"\n{wanted.key}={wanted.value}\n"


def _as_lines(values: Iterable[str]) -> str:
    return "".join(f"\n{value}" for value in values) + "\n"
