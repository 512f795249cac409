"""Settings of the uploader."""

import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ByteSize, Field, field_validator


class UploadSettings(BaseModel):
    local_roots: list[Path] = []
    """The folders from which anyone may submit a local model."""
    admin_reads_any_folder: bool = False
    """Whether the admin may submit any local folder. The one-machine stack turns this on."""
    upload_slots: int = Field(default=2, ge=1)
    """The number of submissions that one uploader works on at the same time."""
    upload_shards: int | None = Field(default=None, ge=1, le=256)
    """The number of shards that one uploader transfers at the same time, over all its submissions. Unset: one per core,
    but at least 2 and at most 32."""
    inspect_slots: int = Field(default=4, ge=1)
    """The number of `inspect` requests that one uploader works on at the same time."""
    hub_outage_timeout: float = Field(default=3600, ge=0)
    """Seconds that a submission waits while the whole Hub is unavailable, before it fails."""
    fast_fp8: bool = True
    """Whether to quantize to `fp8` with plain torch. That is faster than llmcompressor, and gives the same bytes."""
    quantize_on: Literal["auto", "cpu"] = "auto"
    """Where to quantize. `auto` uses an NVIDIA GPU if there is one, and `cpu` always uses the CPU."""
    quantized_copy_pattern: str | None = None
    """How your quantized copies on the Hub are named, such as `MyOrg/{name}-FP8`. You can also use `{owner}`."""
    max_model_size: ByteSize | None = None
    """A size such as `200GiB`. A model whose weights, as submitted, are larger is refused."""
    max_parameters: int | None = Field(default=None, ge=1)
    """A model with more parameters than this is refused."""
    extra_architectures: list[str] = []
    """Architectures that your vLLM can serve, but that Modelyard does not know to be supported."""
    scratch_dir: Path | None = None
    """The folder for the uploader's temporary files. Unset: `scratch` in the home folder."""

    @field_validator("quantized_copy_pattern")
    @classmethod
    def _names_a_repo(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            example = pattern.replace("{name}", "name").replace("{owner}", "owner")
            if "{name}" not in pattern or not re.fullmatch(r"[\w.-]+/[\w.-]+", example, re.ASCII):
                raise ValueError("should be a Hub repo with {name} in it, such as MyOrg/{name}-FP8")
        return pattern
