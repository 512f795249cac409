"""Settings of the uploader."""

import re
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ByteSize, Field, field_validator


class UploadSettings(BaseModel):
    local_roots: list[Path] = Field(default=[], description="Folders under which anyone may submit a local model.")
    admin_reads_any_folder: bool = Field(
        default=False, description="Let the admin submit any local folder. The one-machine stack turns this on."
    )
    upload_slots: int = Field(default=2, ge=1, description="Submissions that one uploader works on at once.")
    upload_shards: int | None = Field(
        default=None,
        ge=1,
        le=256,
        description="Shards that one uploader moves at once, over all its submissions. Unset: one a core, 2 to 32.",
    )
    inspect_slots: int = Field(default=4, ge=1, description="`inspect` requests that one uploader works on at once.")
    fast_fp8: bool = Field(
        default=True, description="Make `fp8` with plain torch, which gives llmcompressor's bytes in less time."
    )
    quantize_on: Literal["auto", "cpu"] = Field(
        default="auto", description="`auto` quantizes on an NVIDIA GPU where one is idle, else on the CPU."
    )
    quantized_copy_pattern: str | None = Field(
        default=None,
        description="Where you keep quantized copies on the Hub, such as `MyOrg/{name}-FP8`; `{owner}` works too.",
    )
    max_model_size: ByteSize | None = Field(
        default=None, description="Refuse a model whose weights, as submitted, are larger, such as `200GiB`."
    )
    max_parameters: int | None = Field(default=None, ge=1, description="Refuse a model with more parameters.")
    extra_architectures: list[str] = Field(
        default=[], description="Architectures that your vLLM serves although Modelyard does not know it to."
    )
    scratch_dir: Path | None = Field(
        default=None, description="Where the uploader keeps files while it works. Unset: `scratch` in the home."
    )

    @field_validator("quantized_copy_pattern")
    @classmethod
    def _names_a_repo(cls, pattern: str | None) -> str | None:
        if pattern is not None:
            example = pattern.replace("{name}", "name").replace("{owner}", "owner")
            if "{name}" not in pattern or not re.fullmatch(r"[\w.-]+/[\w.-]+", example, re.ASCII):
                raise ValueError("should be a Hub repo with {name} in it, such as MyOrg/{name}-FP8")
        return pattern
