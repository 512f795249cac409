"""What PEFT's adapter_config.json says of each layer's rank and scale. Anything beyond plain LoRA is refused."""

import math
import time
from typing import Annotated, Any, Literal, TypeVar

import regex
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

# Each makes PEFT compute something other than `scale * B @ A @ x`.
_VARIANTS = (
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
    "layer_replication",
    "lora_bias",
    "modules_to_save",
    "monteclora_config",
    "target_parameters",
    "trainable_token_indices",
    "use_bdlora",
    "use_dora",
    "use_qalora",
)
# These take the adapter's first values out of the base's weights.
_ALTERED_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
_PATTERN_SECONDS = 2

_Rank = Annotated[int, Field(ge=1)]
_Value = TypeVar("_Value")


class AdapterError(Exception):
    """The files do not hold an adapter that can be applied exactly."""


class LoraConfig(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)

    peft_type: Literal["LORA"] = "LORA"
    r: _Rank = 8
    lora_alpha: float = 8
    use_rslora: bool | None = False
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, float] = {}
    init_lora_weights: bool | str | None = True

    @field_validator("rank_pattern", "alpha_pattern", mode="before")
    @classmethod
    def _null_is_empty(cls, patterns: Any) -> Any:
        return patterns or {}

    @classmethod
    def parse(cls, text: bytes) -> "LoraConfig":
        try:
            config = cls.model_validate_json(text)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise AdapterError(": ".join(map(str, ["adapter_config.json", *first["loc"][:1], first["msg"]]))) from None
        if variant := next((name for name in _VARIANTS if getattr(config, name, None)), None):
            raise AdapterError(f"adapter_config.json sets {variant}")
        if str(config.init_lora_weights).lower().startswith(_ALTERED_BASE):
            raise AdapterError("adapter_config.json's init_lora_weights means that it was trained on an altered base")
        return config

    def scales(self, ranks: dict[str, int]) -> dict[str, float]:
        """`ranks` are those of the tensors, by the layer's name in the adapter."""
        deadline = time.monotonic() + _PATTERN_SECONDS
        scales = {}
        for layer, rank in ranks.items():
            if rank != (declared := _value_for(layer, self.rank_pattern, self.r, deadline)):
                raise AdapterError(f"{layer} has rank {rank}, but adapter_config.json gives it {declared}")
            alpha = _value_for(layer, self.alpha_pattern, self.lora_alpha, deadline)
            scales[layer] = alpha / (math.sqrt(rank) if self.use_rslora else rank)
        return scales


def _value_for(layer: str, patterns: dict[str, _Value], usual: _Value, deadline: float) -> _Value:
    """PEFT's rule. `regex` has the timeout that `re` lacks, without which a pattern could stall every request."""
    for pattern, value in patterns.items():
        try:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            if regex.match(rf"(.*\.)?({pattern})$", layer, timeout=left):
                return value
        except regex.error as error:
            raise AdapterError(f"the pattern {pattern[:100]!r} in adapter_config.json is invalid: {error}") from None
        except TimeoutError:
            raise AdapterError("the patterns in adapter_config.json take too long to match") from None
    return usual
