"""How services reach NATS."""

from pathlib import Path

from pydantic import BaseModel, Field, SecretStr


class NatsSettings(BaseModel):
    nats_url: SecretStr | None = Field(
        default=None, description="NATS servers, comma-separated, with any credentials. Unset, `up` starts one."
    )
    nats_replicas: int = Field(
        default=1, ge=1, le=5, description="Replicas of streams and buckets. `provision` applies it to existing ones."
    )
    nats_user: str | None = Field(default=None, description="The user, unless the URL has credentials.")
    nats_password: SecretStr | None = Field(default=None, description="Goes with the user.")
    nats_token: SecretStr | None = Field(default=None, description="A token, in place of a user.")
    nats_creds: Path | None = Field(
        default=None, description="A `.creds` file with a user's JWT and seed, in place of a user."
    )
    nats_ca: Path | None = Field(
        default=None, description="Use TLS, and trust the authorities in this PEM file. Unset: the system's."
    )
    nats_cert: Path | None = Field(default=None, description="Use TLS, and show this client certificate.")
    nats_key: Path | None = Field(default=None, description="Its private key. Unset: in the certificate's file.")
