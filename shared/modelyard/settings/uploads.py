"""Settings of the uploader."""

from pathlib import Path

from pydantic import BaseModel, Field


class UploadSettings(BaseModel):
    local_roots: list[Path] = Field(default=[], description="Folders under which anyone may submit a local model.")
    admin_reads_any_folder: bool = Field(
        default=False, description="Let the admin submit any local folder. The one-machine stack turns this on."
    )
    upload_slots: int = Field(default=2, ge=1, description="Submissions that one uploader works on at once.")
