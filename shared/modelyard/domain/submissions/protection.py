"""What protects a model from being ended automatically: by crashes, retirement, `--replace` or disuse."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from modelyard.domain.submissions.events import Submitted, Uploaded
from modelyard.domain.submissions.overrides import Overrides
from modelyard.domain.submissions.scorers import users_of
from modelyard.domain.submissions.state import State


@dataclass(frozen=True)
class Protections:
    overrides: Mapping[str, Overrides]
    aliases: Mapping[str, str]
    submissions: Collection[State] = ()
    """At least all that are live, since any of them may use a scorer."""
    operators_scorers: Collection[str] = ()

    def of(self, state: State) -> list[str]:
        """Each reason completes the sentence "It is ...". A model with no reason may be ended."""
        name = state.submission_id
        own = self.overrides.get(name, Overrides())
        users = users_of(state, self.submissions, self.aliases, self.operators_scorers) if _may_score(state) else []
        return [
            *(["pinned"] if own.pinned else []),
            *(["kept for a rollback"] if _is_kept(own) else []),
            *(f"named by the alias {alias}" for alias in self.aliases_of(name)),
            *(f"the scorer of {user}" for user in users),
        ]

    def holds(self, submission_id: str) -> bool:
        """Whether it is pinned, or kept for a rollback."""
        own = self.overrides.get(submission_id, Overrides())
        return own.pinned or _is_kept(own)

    def aliases_of(self, submission_id: str) -> list[str]:
        return [alias for alias, target in self.aliases.items() if target == submission_id]


def _is_kept(own: Overrides) -> bool:
    return own.kept_until is not None and time.time() < own.kept_until


def _may_score(state: State) -> bool:
    """A chat model is no scorer. But one that came as a `reward_repo` is kept until its user has failed on it."""
    submitted, uploaded = state.get(Submitted), state.get(Uploaded)
    return uploaded is None or uploaded.kind == "scorer" or bool(submitted and submitted.on_demand)
