"""How services reach NATS."""

from pathlib import Path

from pydantic import BaseModel, Field, SecretStr


class NatsSettings(BaseModel):
    nats_url: SecretStr | None = None
    """The URLs of the NATS servers, comma-separated. They may contain credentials. Unset: `modelyard up` starts a
    server."""
    nats_replicas: int = Field(default=1, ge=1, le=5)
    """The number of replicas of each NATS stream and bucket. `modelyard provision` applies it to those that already
    exist."""
    nats_user: str | None = None
    """The NATS user. It is not used if the URL contains credentials."""
    nats_password: SecretStr | None = None
    """The password of `NATS_USER`."""
    nats_token: SecretStr | None = None
    """A NATS token, to use instead of a user."""
    nats_creds: Path | None = None
    """A `.creds` file with a user's JWT and seed, to use instead of a user and a password."""
    nats_ca: Path | None = None
    """Turns on TLS, and trusts the certificate authorities in this PEM file. Unset: the system's authorities."""
    nats_cert: Path | None = None
    """Turns on TLS, and presents this client certificate to NATS."""
    nats_key: Path | None = None
    """The private key of `NATS_CERT`. Unset: the key is read from the certificate's file."""
