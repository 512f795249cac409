"""What a submitter may read: which folders, and with whose token."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import get_token

from modelyard.broker.buckets.hub_tokens import TokenCipher
from modelyard.broker.buckets.rows import Credential
from modelyard.domain.submissions.events import ADMIN
from modelyard.errors import SubmissionError
from modelyard_uploader.sources.folder import Folder
from modelyard_uploader.sources.hub import HubRepo
from modelyard_uploader.sources.hub_errors import Token, TokenKind

Source = Folder | HubRepo


@dataclass(frozen=True)
class Access:
    developer: str
    own_token: str | None = field(repr=False)
    credentials: dict[str, Credential]
    local_roots: list[Path]
    admin_reads_any_folder: bool
    cipher: TokenCipher

    def open(self, name: str, revision: str = "main") -> Source:
        if name.startswith("/"):
            anywhere = self.admin_reads_any_folder and self.developer == ADMIN
            return Folder.open(name, None if anywhere else self.local_roots)
        return HubRepo.open(name, revision, self.token_for(name))

    def token_for(self, repo: str) -> Token | None:
        if self.own_token:
            return _token(self.own_token, "the submission's hf_auth_token", "submitted")
        owner = repo.rpartition("/")[0].casefold()
        for name, credential in sorted(self.credentials.items()):
            if self.developer in credential.developers and owner in map(str.casefold, credential.organizations):
                return _token(self.cipher.token_of(credential), f"the stored credential {name!r}", "stored")
        if self.developer == ADMIN and (saved := get_token()):
            return _token(saved, "the uploader's HF_TOKEN or saved login", "login")
        return None


def _token(secret: str, origin: str, kind: TokenKind) -> Token:
    # An HTTP library would refuse such a header with an error that quotes it.
    if not re.fullmatch(r"[!-~]+", secret.strip()):
        message = f"There is a space or a character that is not ASCII in {origin}."
        raise SubmissionError("token_refused", message, "Copy the token again.")
    return Token(secret.strip(), origin, kind)
