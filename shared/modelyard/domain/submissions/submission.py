"""The fields of a submission. Stored events leave the defaults out, so a default never changes."""

import json
import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import unquote

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    field_validator,
    model_validator,
)

from modelyard.domain.chat.formatter import Formatter, Preset
from modelyard.domain.durations import seconds_in
from modelyard.domain.submissions.engine_args import as_words, without_reserved_flags
from modelyard.domain.submissions.gate import Gate
from modelyard.domain.submissions.ids import checked_alias, is_valid_id
from modelyard.domain.submissions.tags import Tags

QuantizationMode = Literal["auto", "none", "fp8", "fp8_block", "w8a8", "w4a16", "w4a16_gptq", "w4a16_autoround"]
CALIBRATED_MODES = ("w4a16_gptq", "w4a16_autoround")
AdapterMode = Literal["auto", "attach", "merge", "ignore"]
Overflow = Literal["truncate", "refuse"]

_NAME = r"[A-Za-z0-9_](?:[A-Za-z0-9_.-]{0,94}[A-Za-z0-9_])?"
_HUB_REPO = re.compile(rf"(?:{_NAME}/)?{_NAME}")
_HUB_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface\.co|hf\.co)/([^?#]*)(?:[?#].*)?", re.IGNORECASE)
_HUB_PAGE = re.compile(
    r"(?P<repo>(?:[^/]+/)?[^/]+?)"
    r"(?:/(?P<view>tree|commit|blob|resolve)/(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+)(?P<rest>/.+)?)?"
)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_REVISION = re.compile(r"[\w][\w./+@-]*")
_MAX_KWARGS_BYTES = 16 * 1024
_MAX_KWARGS_NESTING = 8
# What a template is given for each chat, its functions, and the options of `apply_chat_template` itself.
_RESERVED_KWARGS = frozenset(
    {"messages", "conversation", "conversations", "tools", "add_generation_prompt", "continue_final_message"}
    | {"chat_template", "tokenize", "return_assistant_tokens_mask", "self"}
    | {"raise_exception", "strftime_now", "range", "dict", "namespace", "cycler", "joiner", "lipsum"}
)


def _not_a_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _as_seconds(value: object) -> object:
    if isinstance(value, str) and not re.fullmatch(r"[\d.]+", value) and (value := seconds_in(value)) is None:
        raise ValueError("should be a number of seconds, or a time such as 30m, 1h or 2d")
    return value


def _checked_kwargs(kwargs: object) -> object:
    if not isinstance(kwargs, dict):
        return kwargs
    if reserved := sorted(_RESERVED_KWARGS.intersection(kwargs)):
        raise ValueError(f"may not set {', '.join(reserved)}, which Modelyard decides for each chat")
    level: list[Any] = [kwargs]
    for _ in range(_MAX_KWARGS_NESTING):
        inner = (value for outer in level for value in (outer.values() if isinstance(outer, dict) else outer))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise ValueError(f"is nested more than {_MAX_KWARGS_NESTING} deep")
    try:
        size = len(json.dumps(kwargs, ensure_ascii=False, allow_nan=False).encode())
    except (TypeError, ValueError):
        raise ValueError("should hold only what JSON can; put a date in quotes") from None
    if size > _MAX_KWARGS_BYTES:
        raise ValueError(f"has {size} bytes as JSON; the limit is {_MAX_KWARGS_BYTES}")
    return kwargs


def is_none(value: object) -> bool:
    """A field that came after format 1 is written only when it is set."""
    return value is None


def _without_nulls(model: type[BaseModel], data: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if value is not None or key not in model.model_fields}


Number = Annotated[float, BeforeValidator(_not_a_bool), Field(allow_inf_nan=False)]
Count = Annotated[int, BeforeValidator(_not_a_bool)]
Duration = Annotated[Number, Field(ge=0, le=365 * 86400), BeforeValidator(_as_seconds)]
Replicas = Annotated[Count, Field(ge=1, le=64)]
EngineArgs = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$", coerce_numbers_to_str=True)]],
    Field(max_length=64),
    BeforeValidator(as_words),
    AfterValidator(without_reserved_flags),
]
FormatterChoice = Annotated[
    Annotated[Preset, Tag("(preset)")] | Annotated[Formatter, Tag("(templates)")],
    Discriminator(lambda value: "(preset)" if isinstance(value, str) else "(templates)"),
]
TemplateKwargs = Annotated[dict[str, JsonValue], BeforeValidator(_checked_kwargs)]
MAX_BYTES = 256 * 1024
"""The largest submission, as a file or as an event."""
DEFAULT_REWARD = "default"
MAX_NAME_LENGTH = 128
MAX_CONTEXT_TOKENS = 1_048_576
MAX_OUTPUT_TOKENS = 32_768
PROMOTION_FIELDS = ("alias", "replace", "keep_previous", "evaluate")
ADMIN_FIELDS = ("hardware", "engine_image", "engine_args")


class GenerationParams(BaseModel):
    """Sampling and length settings. A default may be adjusted to the model, but a given value never is."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    temperature: Number = Field(default=1.0, ge=0, le=2)
    top_p: Number = Field(default=1.0, gt=0, le=1)
    min_p: Number = Field(default=0.0, ge=0, le=1)
    top_k: Count = Field(default=40, ge=-1, le=1_000_000)
    presence_penalty: Number = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: Number = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: Number = Field(default=1.0, gt=0, le=10)
    stopping_words: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(default=["\n"], max_length=32)
    max_input_tokens: Count = Field(default=1024, ge=1, le=MAX_CONTEXT_TOKENS)
    best_of: Count = Field(default=8, ge=1, le=64)
    max_output_tokens: Count = Field(default=64, ge=1, le=MAX_OUTPUT_TOKENS)
    max_context_tokens: Count | None = Field(default=None, ge=2, le=MAX_CONTEXT_TOKENS, exclude_if=is_none)
    """A limit on input and output together, so that a short prompt leaves more room for the reply."""
    overflow: Overflow | None = Field(default=None, exclude_if=is_none)
    """What happens to a chat that does not fit. The default is `truncate`."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_the_default(cls, data: Any) -> Any:
        return _without_nulls(cls, data) if isinstance(data, dict) else data

    @property
    def context_length(self) -> int:
        apart = self.max_input_tokens + self.max_output_tokens
        return min(apart, self.max_context_tokens or apart)

    @property
    def input_limit(self) -> int:
        """A chat that is truncated to fit a shared context leaves up to a quarter of it for the reply."""
        kept = 1 if self.overflow == "refuse" else min(self.max_output_tokens, max(self.context_length // 4, 1))
        return min(self.max_input_tokens, self.context_length - kept)

    def output_limit(self, prompt_tokens: int) -> int:
        return min(self.max_output_tokens, self.context_length - prompt_tokens)


class Submission(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model_repo: str = Field(min_length=1, max_length=1024)
    revision: str = Field(default="main", max_length=255)
    model_name: str | None = Field(default=None, min_length=1, max_length=MAX_NAME_LENGTH)
    tags: Tags | None = None
    private: bool | None = None
    quantization_mode: QuantizationMode = "auto"
    calibration: str | None = Field(default=None, min_length=1, max_length=1024)
    adapter_mode: AdapterMode = "auto"
    base_repo: str | None = Field(default=None, min_length=1, max_length=1024)
    base_revision: str | None = Field(default=None, max_length=255)
    formatter: FormatterChoice = "auto"
    chat_template_kwargs: TemplateKwargs | None = None
    preset: Literal["api"] | None = None
    generation_params: GenerationParams = GenerationParams()
    reward_model: str = DEFAULT_REWARD
    reward_repo: str | None = Field(default=None, min_length=1, max_length=1024)
    reward_formatter: FormatterChoice = "auto"
    alias: Annotated[str, AfterValidator(checked_alias)] | None = None
    replace: bool = False
    keep_previous: Duration | None = None
    evaluate: Gate | None = None
    fidelity: bool = False
    replicas: Replicas = 1
    dedicated: bool = False
    hardware: str | None = Field(default=None, min_length=1, max_length=128)
    engine_image: str | None = Field(default=None, pattern=r"^[A-Za-z0-9][A-Za-z0-9._/:@-]*$", max_length=512)
    engine_args: EngineArgs | None = None

    @property
    def is_folder(self) -> bool:
        return self.model_repo.startswith("/")

    @property
    def calibration_dataset(self) -> str | None:
        """The developer's own dataset that the weights are calibrated on. Other schemes ignore the field."""
        return self.calibration if self.quantization_mode in CALIBRATED_MODES else None

    def as_given(self) -> dict[str, Any]:
        """Only the fields that the submitter chose."""
        return self.model_dump(mode="json", exclude_unset=True, include=set(Submission.model_fields))

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = _without_nulls(cls, data)
        fields = {key: value.strip() if isinstance(value, str) else value for key, value in given.items()}
        for keys in (("model_repo", "revision"), ("base_repo", "base_revision")):
            if isinstance(repo := fields.get(keys[0]), str) and (url := _HUB_URL.fullmatch(repo)):
                fields |= _from_hub_path(url[1].strip("/"), fields.get(keys[1]), *keys)
        if isinstance(reward := fields.get("reward_repo"), str) and (url := _HUB_URL.fullmatch(reward)):
            fields["reward_repo"] = _from_hub_path(url[1].strip("/"), "main")["model_repo"]
        return fields

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.reward_repo and self.reward_model != DEFAULT_REWARD:
            raise ValueError("reward_repo and reward_model both name the scorer; keep one")
        if self.replace and not self.alias:
            raise ValueError("replace tears down the alias's previous model, so it needs an alias")
        if self.keep_previous is not None and not self.replace:
            raise ValueError("keep_previous delays the teardown that replace asks for, so it needs replace")
        if self.evaluate and not self.alias:
            raise ValueError("evaluate decides whether an alias moves, so it needs an alias")
        return self

    @field_validator("reward_model")
    @classmethod
    def _names_a_scorer(cls, name: str) -> str:
        if not is_valid_id(name):
            raise ValueError("should be default, or a scorer's id or alias; a Hub repo goes in reward_repo")
        return name

    @field_validator("model_repo", "reward_repo", "base_repo")
    @classmethod
    def _names_a_repo_or_folder(cls, repo: str) -> str:
        if repo.startswith("/") and not _CONTROL.search(repo):
            return repo
        repo = repo.removesuffix("/")
        if not _HUB_REPO.fullmatch(repo) or ".." in repo or "--" in repo:
            raise ValueError("should be a Hub repo such as 'owner/name', a Hub URL, or a folder's absolute path")
        return repo

    @field_validator("revision", "base_revision")
    @classmethod
    def _names_a_revision(cls, revision: str) -> str:
        if not _REVISION.fullmatch(revision) or ".." in revision:
            raise ValueError("should be a branch, a tag or a commit hash")
        return revision

    @field_validator("model_name")
    @classmethod
    def _is_one_line(cls, name: str | None) -> str | None:
        if name is not None and _CONTROL.search(name):
            raise ValueError("should be one line, without control characters")
        return name


def repo_in_url(text: str) -> str | None:
    """The repo of any of its pages on the Hub, or None if the text is not the URL of one."""
    path = url[1].strip("/") if (url := _HUB_URL.fullmatch(text)) else ""
    return page["repo"] if (page := _HUB_PAGE.fullmatch(path)) else "/".join(path.split("/")[:2]) or None


def _from_hub_path(
    path: str, given_revision: object, repo_key: str = "model_repo", revision_key: str = "revision"
) -> dict[str, str]:
    page = _HUB_PAGE.fullmatch(path)
    if page is None:
        raise ValueError(f"{repo_key} is a Hub URL, but not that of a model; use the model's own page")
    if page["view"] is None:
        return {repo_key: page["repo"]}
    revision = unquote(page["revision"])
    if page["view"] == "tree" and page["rest"]:
        raise ValueError(f"{repo_key} points at a folder inside a repo; only a repo's top folder can be submitted")
    if given_revision not in (None, revision):
        raise ValueError(f"{repo_key}'s URL names the revision {revision!r}, but {revision_key} is {given_revision!r}")
    return {repo_key: page["repo"], revision_key: revision}
