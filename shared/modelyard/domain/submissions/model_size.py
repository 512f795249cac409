"""What the uploader records of a model's size. Engines are sized from it."""

from pydantic import BaseModel, Field


class RecurrentState(BaseModel, frozen=True):
    """What recurrent layers keep for each sequence, however long it is."""

    layers: int = Field(ge=1)
    bytes_per_layer: int = Field(ge=1)
    attention_layers: int = Field(ge=0)
    """The layers that have a KV cache. A layer may be of both kinds."""


class ModelSize(BaseModel, frozen=True):
    parameters: int = Field(ge=0, le=10**15)
    weight_bytes: int
    """As stored, after quantization."""
    kv_bytes_per_token: int
    """At two bytes a value, over all layers; 0 for a model without a KV cache."""
    attention_heads: int
    kv_heads: int
    cast_bytes: int | None = None
    """If some weights are stored in float32: `weight_bytes` after vLLM has cast them to 16 bits."""
    avoids_float16: bool = False
    """The model is unstable in float16, so on a GPU without bfloat16 it runs in float32."""
    recurrent_state: RecurrentState | None = None

    def kv_shards(self, devices: int) -> int:
        """With more devices than KV heads, each device holds a whole head."""
        return min(devices, max(self.kv_heads, 1))
