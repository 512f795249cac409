"""The results of inspecting a checkpoint. They are plain data, because a child process sends them to the service."""

import math
import re
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from modelyard.domain.chat.formatter import Formatter
from modelyard.domain.chat.template import ChatTemplate
from modelyard.domain.submissions.model_size import RecurrentState
from modelyard.domain.submissions.recipe import ModelKind
from modelyard_uploader.sources.files import File

DTYPE_BITS = {
    **dict.fromkeys(("F64", "I64", "U64", "C64"), 64),
    **dict.fromkeys(("F32", "I32", "U32"), 32),
    **dict.fromkeys(("F16", "BF16", "I16", "U16"), 16),
    **dict.fromkeys(("F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0", "I8", "U8", "BOOL"), 8),
    **dict.fromkeys(("F6_E2M3", "F6_E3M2"), 6),
    "F4": 4,
}
"""By the names that safetensors gives them."""
PLAIN_FLOATS = ("BF16", "F16", "F32")
MERGE_VERSION = 2
"""Version 1 merged some adapters wrongly. What it stored of an adapter is reused only after a new examination."""


class Tensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int = 0
    """Its offset in a safetensors file. In a pickle, where tensors are found by name, the offset within the tensor."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) * DTYPE_BITS[self.dtype] // 8


class Delta(NamedTuple):
    """The names of the adapter's tensors that change one weight by `scale * B @ A`."""

    a: str
    b: str
    scale: float
    transposed: bool
    shape: tuple[int, ...]
    """That of the product. Three dimensions mean a stack of experts, each with factors of its own."""
    magnitude: str | None = None
    """DoRA's length of each row."""
    first_row: int = 0
    """Where the weight starts in the product, if it is only a part of a stack."""

    @property
    def experts(self) -> int:
        return math.prod(self.shape[:-2])


class TokenRows(NamedTuple):
    """The adapter's tensor whose rows replace some of an embedding's or a head's."""

    name: str
    indices: tuple[int, ...]
    shape: tuple[int, ...]


class Pair(NamedTuple):
    """An adapter's two factors for one linear layer, which add `scale * B @ A` to its weight."""

    module: str
    a: Tensor
    b: Tensor
    scale: float


class Layers(NamedTuple):
    """What config.json says of the places where an adapter could attach."""

    architecture: str
    kind: ModelKind
    linear: dict[str, tuple[int, int]]
    """The rows and columns of each linear layer but the head, by its module's name."""


class Step(NamedTuple):
    """How one tensor of the artifact is made."""

    source: Tensor
    name: str
    quantizable: bool = False
    finite: bool = True
    """False for a buffer such as an attention mask, where infinity has a meaning."""
    delta: Delta | None = None
    tied: bool = False
    """One of two tensors that the config calls the same. Whether they are is known once both have been read."""
    pieces: tuple["Step", ...] = ()
    """For experts fused into one tensor: the matrices that take its place when the model is quantized."""
    tokens: TokenRows | None = None
    held: int | None = None
    """How many of the source's bytes are read from its file. Zeros follow them, which `tokens` may replace."""

    @property
    def is_merged(self) -> bool:
        return bool(self.delta or self.tokens)


class Shard(NamedTuple):
    file: File
    steps: tuple[Step, ...]
    header_digest: str | None
    """Of the header that the steps were made from; None for a pickle."""


class Matrices(BaseModel, frozen=True):
    """Quantizable weights of one shape and role."""

    example: str
    rows: int
    columns: int
    dtype: str
    split: Literal["rows", "kv_rows", "columns", "none"]
    """The dimension that tensor parallelism splits."""
    count: int


class TokenNames(BaseModel, frozen=True):
    """What a chat template needs to know of the tokenizer."""

    special: dict[str, str] = {}
    """The tokens that have a role, by names such as `bos_token`."""
    added: dict[str, int] = {}


class ChatStyle(BaseModel, frozen=True):
    formatter: Formatter
    preamble: str
    end_token: int | None
    has_system_turn: bool


class OwnChat(BaseModel, frozen=True):
    """What was learned from a model's chat template. None of it is stored with the weights."""

    template: ChatTemplate | None = None
    unusable_because: str = "it has none"
    style: ChatStyle | None = None
    shortest_prompt: str = ""
    """Nearly all of it is the template's own text, which cannot be truncated."""
    own_tokens: int | None = None
    """Its length. It is counted only if it may be long."""
    reasons: bool = False
    """The model reasons even if a request does not ask for that."""
    notes: list[str] = []


class Tokens(NamedTuple):
    """How a model's text becomes tokens, in a form that does not depend on the program that saved the tokenizer."""

    digest: str
    """Of the vocabulary, the merges, and what becomes of some sample texts."""
    added: dict[str, tuple[int, ...]]
    """The id and the options of each added token."""
    padding: str | None
    ends: frozenset[int]
    names: TokenNames


class Quantized(BaseModel, frozen=True):
    """How a checkpoint came quantized."""

    method: str
    scheme: str | None
    """The equivalent Modelyard scheme, if there is one."""
    refused_by_vllm: str | None = Field(default=None, exclude=True)
    """The option that vLLM refuses. It depends on vLLM's release, and so is never stored."""


class Correction(BaseModel, frozen=True):
    """Says that merge version 1 made another model of the same files, so that this one needs an address of its own."""

    unless_equal: tuple[int, Tensor, Tensor] | None = None
    """The number of a file of the base, its tensor, and one of the adapter. If they are equal, version 1 was right."""


_RECURRENT_FAMILIES = re.compile(
    r"Bailing|FalconH1|Glm5Next|.*Hybrid|KimiLinear|Lfm2|Mamba2|MiniCPMV4|NemotronH|Qwen(3Next|3_5|4Exp)|Zamba2|Zaya"
)


class Description(BaseModel, frozen=True):
    """All that planning needs. It depends on the files alone, and is stored with the artifact for the next time."""

    architecture: str
    kind: ModelKind
    is_decoder: bool
    has_attention_backend: bool
    parameters: int
    context_limit: int | None
    kv_bytes_per_token: int
    attention_heads: int
    kv_heads: int
    recurrent_state: RecurrentState | None = None
    weight_bytes: int
    matrices: list[Matrices]
    unquantizable: str | None = None
    """Why no scheme applies."""
    quantized: Quantized | None = None
    token_names: TokenNames = TokenNames()
    notes: list[str] = []
    merge_version: int = 1
    """That of the release that examined the files."""
    correction: Correction | None = None
    adapter_unties: bool = False
    """The base's head is its embedding, but the adapter makes them differ."""

    @property
    def lacks_recurrent_state(self) -> bool:
        """It was stored by a release that did not size recurrent layers, and the model has some."""
        return "recurrent_state" not in self.model_fields_set and bool(_RECURRENT_FAMILIES.match(self.architecture))


@dataclass(frozen=True)
class Contents:
    """All that building needs."""

    shards: list[Shard]
    config: dict[str, Any]
    token_ids: dict[str, Any]
    """The start of generation_config.json."""
    documents: dict[str, bytes]
    """Small files, as they will be stored."""
    left_alone: list[str]
    """Linear modules that are not quantizable, by every name that an engine may know them by."""


class Findings(NamedTuple):
    description: Description
    contents: Contents
