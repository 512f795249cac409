"""Every setting, from `MODELYARD_*` variables or a TOML file. `make docs` publishes their docstrings."""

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

    home: Path = _DEFAULT_HOME
    """The home folder. It holds all data of the one-machine stack, and temporary files."""
    url: str | None = None
    """The URL of the gateway, for clients. Unset: clients use the local stack."""
    api_key: SecretStr | None = None
    """The API key that a client sends. Unset: the admin key of the local stack."""

    admin_key: SecretStr | None = None
    """The admin's API key. Unset: a key is generated and saved as `admin.key` in the home folder."""
    token_key: SecretStr | None = Field(default=None, min_length=32)
    """The key that [encrypts stored Hub tokens](../how-to/keys.md#encrypt-hub-tokens): at least 32 random characters.
    Unset: a stack that runs its own NATS generates `token.key` in the home folder, and others do not encrypt."""
    host: str = "127.0.0.1"
    """The address on which the gateway and the health port listen."""
    port: int = Field(default=8750, ge=1, le=65535)
    """The gateway's port. Unset: `modelyard up` chooses a free port instead of the default."""
    health_port: int | None = Field(default=None, ge=1, le=65535)
    """The port for a service's [health checks and `/metrics`](../how-to/monitoring.md). `modelyard up` uses this port
    and the following ones, one for each process."""
    log_format: Literal["text", "json"] = "text"
    """The format of the services' own logs: `text` or `json`."""

    s3_endpoint: str | None = None
    """The URL of the S3 server. Unset: `modelyard up` starts MinIO, and `modelyard serve` uses the `AWS_*`
    variables."""
    s3_bucket: str = "modelyard"
    """The S3 bucket for artifacts. It is created if it does not exist."""
    s3_region: str | None = None
    """The S3 region. Unset: the region from the `AWS_*` variables, or else `us-east-1`. If the store answers that the
    bucket is in another region, that one is used."""
    s3_access_key: str | None = None
    """The S3 access key. Unset: boto3 searches for credentials as usual."""
    s3_secret_key: SecretStr | None = None
    """The secret key that belongs to `S3_ACCESS_KEY`."""
    s3_addressing: Literal["auto", "path", "virtual"] = "auto"
    """The S3 addressing style: `path` or `virtual`. `auto` tries both."""
    nats_server: Path | None = None
    """The path of the `nats-server` program. Unset: it is found on PATH, or else downloaded."""
    minio: Path | None = None
    """The path of the `minio` program. Unset: it is found on PATH, or else downloaded."""
    tools_dir: Path = Path("~/.cache/modelyard")
    """The folder in which downloaded server programs are kept."""

    lease: float = Field(default=30, ge=1)
    """Seconds that a worker may be silent before another worker takes over its job."""
    max_attempts: int = Field(default=5, ge=1)
    """The number of attempts at a stage before a transient error fails the submission."""
    retry_delay: float = Field(default=5, gt=0)
    """Seconds before the first retry. The delay doubles with each retry, up to five minutes."""
    drain_timeout: float = Field(default=20, ge=0)
    """Seconds that a stopping worker gives its jobs to finish, before it returns them to the queue."""

    runtime: Literal["process", "kubernetes", "kserve"] = "process"
    """Where engines run: `process` (on this machine), `kubernetes` or `kserve`."""
    engine: Literal["auto", "vllm", "builtin"] = "auto"
    """The engine that serves models. `auto` chooses `vllm` on a cluster, or on a machine with both vLLM and an NVIDIA
    GPU. Otherwise it chooses `builtin`."""
    vllm_command: str | None = None
    """The command that starts vLLM's API server. The deployer adds its own flags, unless the command already has
    them."""
    engine_memory: ByteSize | None = None
    """The memory that engines may reserve on each device, such as `20GiB`. Unset: 92% of a GPU's memory, or 80% of main
    memory."""
    start_timeout: float = Field(default=900, gt=0)
    """Seconds that an engine may take to give its first answer. The deployer adds 20 s for each GB of weights."""
    max_restarts: int = Field(default=3, ge=0)
    """How many times within an hour a deployed engine may crash before its submission fails. A pinned or aliased model
    never fails."""
    overtake_limit: float = Field(default=600, ge=0)
    """Seconds during which smaller models may start before a model that is waiting for free memory."""
    evict_after: float = Field(default=900, ge=0)
    """Seconds that an engine must have been idle before it [sleeps](../how-to/sharing.md#idle-engines-sleep) to make
    room for another."""
    idle_timeout: float | None = Field(default=None, gt=0)
    """Seconds after which any idle engine sleeps, even if nothing waits. Unset: engines sleep only to make room."""
    reconcile_interval: float = Field(default=2, gt=0)
    """Seconds between the deployer's checks of the engines."""

    stress_requests: int | None = Field(default=None, ge=1)
    """The number of requests in one round of the stress check. Unset: 5 on one machine, 30 on a cluster."""
    stress_timeout: float | None = Field(default=None, gt=0)
    """Seconds that each request of the stress check may take. Unset: 120 on one machine, 20 on a cluster."""
    stress_rounds: int = Field(default=3, ge=1)
    """The submission fails after this many rounds of the stress check have had a failed request."""
    chat_timeout: float = Field(default=300, gt=0)
    """Seconds that the gateway waits for a model's reply. An engine or a gateway that is stopping waits as long for its
    chats to end."""
    default_reward_model: str | None = None
    """The id or alias of the scorer that `reward_model: default` uses. Unset: no scorer is used."""
    reward_timeout: float = Field(default=30, gt=0)
    """Seconds that a chat waits for its scorer before it continues without it."""
    max_chats: int = Field(default=256, ge=1)
    """The maximum number of chats in progress on one gateway. When they are reached, each model and key keeps a fair
    share, and further chats get a 429."""

    sweep_interval: float = Field(default=30, gt=0)
    """Seconds between the reaper's sweeps."""
    deactivation_grace: float = Field(default=60, ge=0)
    """Seconds between a submission's deactivation and its teardown."""
    artifact_retention: float = Field(default=86400, ge=0)
    """Seconds that an unused artifact is kept for reuse. 0 deletes it at once."""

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
