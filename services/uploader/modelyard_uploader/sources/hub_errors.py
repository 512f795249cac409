"""Translates the Hub's refusals into errors that say whose fault they are.

The codes and texts that are matched here are those of `hf_raise_for_status` in huggingface_hub.
"""

import json
import time
from contextlib import suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Literal

import requests
from huggingface_hub.utils._http import parse_ratelimit_headers

from modelyard.errors import ModelyardError, OutageError, SubmissionError, TransientError

TokenKind = Literal["submitted", "stored", "login"]
"""The uploader's login serves only the admin, so it is the operator's and the submitter's at once."""

_DISABLED = "Access to this resource is disabled."
_LONGEST_RETRY_AFTER = 3600
_LONGEST_BODY = 4096
_LONGEST_REASON = 400
_BRING = "submit with an hf_auth_token that can read it, or ask the operator to store a credential."


class AccountError(OutageError):
    """The operator's token or allowance is at fault. Only the submissions that depend on it wait."""


@dataclass(frozen=True)
class Token:
    secret: str = field(repr=False)
    origin: str
    """Where the token came from, for error messages."""
    kind: TokenKind


@dataclass(frozen=True)
class Answer:
    """A response with an error status, and what was asked."""

    repo: str
    revision: str
    token: Token | None
    what: str
    response: requests.Response
    is_from_file_server: bool

    def error(self) -> ModelyardError:
        status, code = self.response.status_code, self.response.headers.get("X-Error-Code")
        reason = self._reason()
        said = f' The Hub says: "{reason}"' if reason else ""
        if code == "EgressLimitReached" or (status == 402 and not self.is_from_file_server):
            return self._limit_reached(said)
        if status in (408, 429) or status >= 500:
            hint = "This is usually temporary. A token raises the Hub's rate limit."
            busy = TransientError("hub_busy", f"The Hub answered {status} for {self.repo}'s {self.what}.{said}", hint)
            busy.retry_after = self._retry_after()
            return busy
        if self.is_from_file_server:
            return unreachable(self.repo, self.what, f"its file server answered {status}", said)
        if status == 407:
            return unreachable(self.repo, self.what, "a proxy on the way asks for credentials")
        if error := self._about_access(status, code, reason, said) or self._about_absence(status, code, said):
            return error
        message = f"The Hub answered {status} for {self.repo}'s {self.what} when asked {self._asked}.{said}"
        # The first request holds nothing but the submission's name and revision.
        if self.what == "revision" and status in (400, 414, 422):
            return SubmissionError("hub_refused", message, "Check the repo's name and `revision`.")
        return TransientError("hub_refused", message, "If this continues, check any proxy or Hub mirror in between.")

    def _limit_reached(self, said: str) -> ModelyardError:
        message = f"The Hub's download limit is reached, so {self.repo} cannot be read {self._asked}.{said}"
        if self.token and self.token.kind == "submitted":
            hint = "Raise the allowance of the token's account and resubmit, or submit with another token."
            return SubmissionError("hub_limit_reached", message, hint)
        hint = "The operator can raise the allowance, or store the credential of another account."
        return AccountError("hub_limit_reached", message, hint)

    def _about_access(self, status: int, code: str | None, reason: str, said: str) -> ModelyardError | None:
        token = self.token
        if code == "GatedRepo":
            message = f"{self.repo} is gated, and cannot be read {self._asked}.{said}"
            return SubmissionError("repo_gated", message, f"Accept its terms on the Hub, then {_BRING}")
        if reason == _DISABLED or status in (410, 451):
            message = f"{self.repo} is disabled on the Hub, which answered {status}.{said}"
            return SubmissionError("repo_disabled", message, "Its page on the Hub says why. Submit another repo.")
        if status == 401 and token and any(word in reason.lower() for word in ("invalid", "expired", "revoked")):
            message = f"The Hub does not accept {token.origin}.{said}"
            if token.kind == "stored":
                return AccountError("token_refused", message, "The operator has to replace the credential's token.")
            return SubmissionError("token_refused", message, "Replace the token: it is wrong, expired or revoked.")
        # The Hub gives a reason for a 403. A bare one is how some mirrors answer for a repo that they do not have.
        if status == 403 and "X-Error-Message" in self.response.headers and not (code or "").endswith("NotFound"):
            message = f"The Hub forbids reading {self.repo} {self._asked}.{said}"
            if token and token.kind == "stored":
                return AccountError("repo_forbidden", message, "The operator has to let the token read this repo.")
            hint = "Give the token permission to read this repo." if token else f"If it needs a token, {_BRING}"
            return SubmissionError("repo_forbidden", message, hint)
        return None

    def _about_absence(self, status: int, code: str | None, said: str) -> ModelyardError | None:
        is_bare_404 = status == 404 and not code
        if code == "RevisionNotFound" or (is_bare_404 and self.what == "revision" and self.revision != "main"):
            message = f"{self.repo} has no branch, tag or commit {self.revision!r}.{said}"
            return SubmissionError("revision_not_found", message, "Correct `revision`, or leave it out for `main`.")
        if code == "EntryNotFound" or status == 416 or (is_bare_404 and self.what not in ("revision", "file list")):
            message = f"The Hub lists {self.repo}'s {self.what}, but the file is missing or incomplete.{said}"
            return SubmissionError("file_missing", message, "Upload the file again.")
        if code == "RepoNotFound" or status in (401, 403, 404):
            message = f"{self.repo} does not exist or is private: the Hub answered {status} when asked {self._asked}."
            # Its reason for a 401 speaks of a wrong password, even if none was sent.
            message += "" if status == 401 and not self.token else said
            return SubmissionError("repo_not_found", message, f"Check the name. If the repo is private, {_BRING}")
        return None

    @property
    def _asked(self) -> str:
        return f"with {self.token.origin}" if self.token else "without a token"

    def _reason(self) -> str:
        """One line that is safe to log. A file server's body is left out, because it may quote the signed URL."""
        reason = self.response.headers.get("X-Error-Message", "")
        if not reason and not self.is_from_file_server:
            with suppress(ValueError, KeyError, TypeError, RecursionError, requests.RequestException):
                reason = str(json.loads(next(self.response.iter_content(_LONGEST_BODY), b""))["error"])
        if self.token:
            reason = reason.replace(self.token.secret, "(the token)")
        return " ".join("".join(c if c.isprintable() else " " for c in reason).split())[:_LONGEST_REASON]

    def _retry_after(self) -> float:
        stated = self.response.headers.get("Retry-After", "").strip()
        limit = parse_ratelimit_headers(self.response.headers)
        seconds: float = limit.reset_in_seconds if limit and limit.remaining == 0 else 0
        with suppress(ValueError):
            seconds = int(stated) if stated.isdigit() else parsedate_to_datetime(stated).timestamp() - time.time()
        return min(max(seconds, 0), _LONGEST_RETRY_AFTER)


def unreachable(repo: str, what: str, cause: str, said: str = "") -> TransientError:
    message = f"Reading {repo}'s {what} from the Hub failed: {cause}.{said}"
    return TransientError("hub_unreachable", message, "Check the uploader's network, and HF_ENDPOINT if it is set.")
