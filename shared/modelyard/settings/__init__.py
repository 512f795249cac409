"""Every setting, from `MODELYARD_*` variables or a TOML file. `make docs` publishes the descriptions."""

import os
import tomllib
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ByteSize, Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from modelyard.domain.validation_messages import validation_message
from modelyard.errors import OperatorError
from modelyard.parsing.text import decode
from modelyard.settings.arena import ArenaSettings
from modelyard.settings.cluster import ClusterSettings
from modelyard.settings.measuring import MeasuringSettings
from modelyard.settings.nats import NatsSettings
from modelyard.settings.uploads import UploadSettings

_DEFAULT_HOME = Path("~/.modelyard")


class Settings(BaseSettings, NatsSettings, UploadSettings, ClusterSettings, MeasuringSettings, ArenaSettings):
    model_config = SettingsConfigDict(env_prefix="MODELYARD_", env_ignore_empty=True, validate_default=True)

    home: Path = Field(default=_DEFAULT_HOME, description="All state of the one-machine stack, and scratch space.")
    url: str | None = Field(default=None, description="The gateway, for clients. Unset: the local stack.")
    api_key: SecretStr | None = Field(default=None, description="The client's key. Unset: the local admin's.")

    admin_key: SecretStr | None = Field(
        default=None, description="The admin's API key. Unset: generated and saved in the home as `admin.key`."
    )
    host: str = Field(default="127.0.0.1", description="The address that the gateway and the health port listen on.")
    port: int = Field(default=8750, ge=1, le=65535, description="The gateway's port. Unset, `up` takes a free one.")
    health_port: int | None = Field(
        default=None,
        ge=1,
        le=65535,
        description="Where a service answers [probes and `/metrics`](../how-to/monitoring.md). `up` counts on from it.",
    )
    log_format: Literal["text", "json"] = Field(default="text", description="How services write their own logs.")

    s3_endpoint: str | None = Field(
        default=None, description="The store's URL. Unset, `up` starts MinIO, and `serve` follows `AWS_*`."
    )
    s3_bucket: str = Field(default="modelyard", description="The bucket for artifacts; created if it is missing.")
    s3_region: str | None = Field(default=None, description="Unset: as `AWS_*` says, else `us-east-1`.")
    s3_access_key: str | None = Field(default=None, description="Unset: boto3's usual search for credentials.")
    s3_secret_key: SecretStr | None = Field(default=None, description="Goes with the access key.")
    s3_addressing: Literal["auto", "path", "virtual"] = Field(
        default="auto", description="How the bucket is addressed; `auto` tries both."
    )
    nats_server: Path | None = Field(default=None, description="The `nats-server` program. Unset: PATH, else fetched.")
    minio: Path | None = Field(default=None, description="The `minio` program. Unset: PATH, else fetched.")
    tools_dir: Path = Field(default=Path("~/.cache/modelyard"), description="Where fetched servers are kept.")

    lease: float = Field(
        default=30, ge=1, description="Seconds of silence after which a worker's job goes to another worker."
    )
    max_attempts: int = Field(default=5, ge=1, description="Attempts at a stage before a transient error is final.")
    retry_delay: float = Field(
        default=5, gt=0, description="Seconds before the first retry; doubled each time, up to five minutes."
    )
    drain_timeout: float = Field(
        default=20, ge=0, description="Seconds that a stopping worker gives its jobs before handing them back."
    )

    runtime: Literal["process", "kubernetes", "kserve"] = Field(default="process", description="Where engines run.")
    engine: Literal["auto", "vllm", "builtin"] = Field(
        default="auto",
        description="`auto` is `vllm` on a cluster or where it is installed beside an NVIDIA GPU, else `builtin`.",
    )
    vllm_command: str | None = Field(
        default=None,
        description="The command that starts vLLM's API server; derived flags are added unless it has them already.",
    )
    engine_memory: ByteSize | None = Field(
        default=None,
        description="Memory that engines may reserve on each device, such as `20GiB`. "
        "Unset: 92% of a GPU's, or 80% of main memory.",
    )
    start_timeout: float = Field(
        default=900,
        gt=0,
        description="Seconds an engine may take to give its first answer, plus 20 for each GB of weights.",
    )
    max_restarts: int = Field(
        default=3, ge=0, description="Crashes of a deployed engine within an hour that are answered by a restart."
    )
    overtake_limit: float = Field(
        default=600, ge=0, description="Seconds for which smaller models may pass one that waits for room."
    )
    reconcile_interval: float = Field(default=2, gt=0, description="Seconds between the deployer's looks at engines.")

    stress_requests: int | None = Field(
        default=None, ge=1, description="Requests in a stress round. Unset: 5 on one machine, 30 on a cluster."
    )
    stress_timeout: float | None = Field(
        default=None, gt=0, description="Seconds allowed to each. Unset: 120 on one machine, 20 on a cluster."
    )
    stress_rounds: int = Field(default=3, ge=1, description="Rounds with a failure before the submission fails.")
    chat_timeout: float = Field(default=300, gt=0, description="Seconds that the gateway waits for a model's reply.")
    default_reward_model: str | None = Field(
        default=None, description="The id or alias of the scorer behind `reward_model: default`. Unset: no scorer."
    )
    reward_timeout: float = Field(default=30, gt=0, description="Seconds after which a chat does without its scorer.")
    max_chats: int = Field(default=256, ge=1, description="Chats in flight on one gateway; the next gets a 429.")

    sweep_interval: float = Field(default=30, gt=0, description="Seconds between the reaper's sweeps.")
    deactivation_grace: float = Field(default=60, ge=0, description="Seconds from `deactivated` to the teardown.")
    artifact_retention: float = Field(
        default=86400, ge=0, description="Seconds that an unused artifact is kept for reuse; 0 deletes it at once."
    )

    @property
    def operators_scorers(self) -> list[str]:
        return [name for name in (self.default_reward_model, self.safety_classifier) if name]

    @field_validator("home", "tools_dir", "nats_server", "minio")
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @model_validator(mode="after")
    def _autoscaler_can_work(self) -> Self:
        if self.autoscaler == "kserve" and self.runtime != "kserve":
            raise ValueError("autoscaler `kserve` needs the runtime `kserve`")
        if self.autoscaler == "keda" and not self.prometheus_url:
            raise ValueError("autoscaler `keda` needs prometheus_url")
        return self

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return init_settings, env_settings, _FileSource(settings_cls)


class _FileSource(PydanticBaseSettingsSource):
    """`MODELYARD_CONFIG`, or `config.toml` in the home, in whatever encoding an editor saved it."""

    def get_field_value(self, field: Any, field_name: str) -> tuple[Any, str, bool]:
        return None, field_name, False

    def __call__(self) -> dict[str, Any]:
        named = os.environ.get("MODELYARD_CONFIG")
        path = Path(named or Path(self.current_state.get("home", _DEFAULT_HOME), "config.toml")).expanduser()
        if not named and not path.exists():
            return {}
        try:
            return tomllib.loads(decode(path.read_bytes()))
        except (OSError, ValueError) as error:
            raise OperatorError("invalid_setting", f"Cannot read {path}: {error}", "It should be TOML.") from error


def load_settings() -> Settings:
    hint = "Settings are MODELYARD_* variables or keys of config.toml; docs/reference/settings.md lists them."
    try:
        return Settings()
    except ValidationError as error:
        raise OperatorError("invalid_setting", validation_message(error, Settings), hint) from None
    except SettingsError as error:
        raise OperatorError("invalid_setting", f"{error}; a list is written as JSON.", hint) from None
