"""How services reach NATS."""

from pydantic import BaseModel, Field, SecretStr


class NatsSettings(BaseModel):
    nats_url: SecretStr | None = Field(
        default=None, description="NATS servers, comma-separated, with any credentials. Unset, `up` starts one."
    )
    nats_replicas: int = Field(default=1, ge=1, le=5, description="Replicas of streams and buckets when first made.")
