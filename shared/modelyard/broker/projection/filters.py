"""Which submissions a list has, as a condition of SQL. Pure."""

from dataclasses import dataclass
from datetime import datetime

from modelyard.broker.projection.search import search_terms, tag_term
from modelyard.domain.submissions.names import repo_key
from modelyard.domain.submissions.tags import TagFilter

_TIME = "submitted_at, sequence"


@dataclass(frozen=True)
class SubmissionFilter:
    status: str | None = None
    error_code: str | None = None
    model_repo: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    replayed: bool | None = None
    before: int | None = None
    """The log position of the last submission on the page before."""
    developer_uid: str | None = None
    viewer: str | None = None
    """Leave out what is private, unless it is this developer's."""
    search: str | None = None
    base_repo: str | None = None
    twins: bool = True
    tags: tuple[TagFilter, ...] = ()

    def as_sql(self) -> tuple[str, list[object]]:
        """With the values of its placeholders."""
        conditions = {
            "status = ?": self.status,
            "error_code = ?": self.error_code,
            "repo_key = ?": self.model_repo and repo_key(self.model_repo),
            "base_key = ?": self.base_repo and repo_key(self.base_repo),
            "submitted_at >= ?": self.since and self.since.timestamp(),
            "submitted_at < ?": self.until and self.until.timestamp(),
            "EXISTS (SELECT 1 FROM submissions later WHERE later.replay_of = submissions.id) = ?": self.replayed,
            f"({_TIME}) < (SELECT {_TIME} FROM submissions WHERE sequence = ?)": self.before,
            "developer_uid = ?": self.developer_uid,
            "(NOT private OR developer_uid = ?)": self.viewer,
            "twin = ?": None if self.twins else False,
        }
        given = [(condition, value) for condition, value in conditions.items() if value is not None]
        given += [("instr(words, ?)", term) for term in search_terms(self.search or "")]
        given += [("instr(tags, ?)", tag_term(wanted)) for wanted in self.tags]
        return " AND ".join(condition for condition, _ in given) or "1", [value for _, value in given]
