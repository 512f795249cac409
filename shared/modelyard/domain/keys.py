"""API keys: their owners, roles and quotas."""

from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, Field, model_validator

from modelyard.domain.submissions.events import ADMIN, Submitted
from modelyard.domain.submissions.state import State
from modelyard.domain.submissions.submission import Count, is_none

Role = Literal["admin", "developer", "app"]


class Quota(BaseModel, frozen=True, extra="forbid"):
    """Null means no limit."""

    max_live: Count | None = Field(default=None, ge=0, le=1_000_000, description="Live replicas in total.")
    max_parameters: Count | None = Field(default=None, ge=1, le=10**15, description="Parameters of one model.")
    requests_per_minute: Count | None = Field(default=None, ge=1, le=10**9)
    # Left out while it is null, so that an older gateway or client can still read the key.
    max_dataset_bytes: Count | None = Field(
        default=None, ge=0, le=10**15, description="Of all datasets together.", exclude_if=is_none
    )
    max_evaluations: Count | None = Field(
        default=None, ge=0, le=1_000_000, description="Unfinished evaluations.", exclude_if=is_none
    )


class NewKey(BaseModel, frozen=True, extra="forbid"):
    name: str = Field(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=128, description="The key's owner.")
    role: Role = "developer"
    quota: Quota = Quota()

    @model_validator(mode="after")
    def _has_a_name_of_its_own(self) -> Self:
        if not self.name.strip():
            raise ValueError("name is blank")
        if self.role != "admin" and self.name.strip() == ADMIN:
            raise ValueError(f"the name {ADMIN} is reserved for keys with the admin role")
        return self


class Key(BaseModel, frozen=True):
    """All that is known of a key but its secret."""

    key_id: str
    name: str
    role: Role
    developer_uid: str
    quota: Quota = Quota()
    created: datetime | None = None
    revoked: datetime | None = None

    def owns(self, state: State) -> bool:
        submitted = state.get(Submitted)
        is_author = self.role == "developer" and submitted and submitted.developer_uid == self.developer_uid
        return self.role == "admin" or bool(is_author)

    def sees(self, state: State) -> bool:
        return self.owns(state) or not state.is_private

    def talks_to(self, state: State) -> bool:
        return self.role == "app" or self.sees(state)


ROOT = Key(key_id="root", name=ADMIN, role="admin", developer_uid=ADMIN)
"""The admin key that is configured in the settings."""
