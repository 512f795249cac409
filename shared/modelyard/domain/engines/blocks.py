"""How vLLM divides the cache of a model with recurrent layers. docs/explanation/memory.md has a worked example.

It follows `_align_hybrid_block_size`, `_get_kv_cache_groups_uniform_page_size` and `MambaManager` of vLLM 0.35.
"""

import math
from typing import NamedTuple

from modelyard.domain.submissions.model_size import ModelSize
from modelyard.domain.submissions.submission import GenerationParams

_TOKEN_ALIGNMENT = 16
# With prefix caching, a sequence holds its state and the copy that it last left at the end of a block.
_STATES_PER_SEQUENCE = 2


class Blocks(NamedTuple):
    """One block holds, for a group of layers, either one sequence's state or the keys and values of some tokens."""

    size: int
    """In bytes, on each device."""
    tokens: int
    state_groups: int
    attention_groups: int

    @property
    def least_per_sequence(self) -> int:
        """In bytes, for its state and its first tokens."""
        return self.size * (self._states + self.attention_groups)

    def cache_for(self, params: GenerationParams, chats: int) -> int:
        # A chat's candidates share only the whole blocks of its prompt.
        shared = (params.context_length - params.output_limit(1)) // self.tokens
        own = math.ceil(params.context_length / self.tokens) - shared
        chat = (shared + params.best_of * own) * self.attention_groups + params.best_of * self._states
        return self.size * (self._spare + chats * chat)

    def tokens_in(self, cache: int) -> float:
        """The longest single sequence that a cache of this many bytes holds."""
        if not self.attention_groups:
            return math.inf
        free = cache // self.size - self._spare - self._states
        return max(free, 0) // self.attention_groups * self.tokens

    @property
    def _states(self) -> int:
        return _STATES_PER_SEQUENCE * self.state_groups

    @property
    def _spare(self) -> int:
        """For vLLM's null block, the checkpoints of a prompt, and kernels that round a block up further."""
        return self._states + 2


def blocks_of(size: ModelSize, devices: int) -> Blocks | None:
    """None for a model without recurrent layers."""
    if (state := size.recurrent_state) is None:
        return None
    page = math.ceil(state.bytes_per_layer / devices)
    if not (state.attention_layers and size.kv_bytes_per_token):
        return Blocks(state.layers * page, 1, 1, 0)
    token = math.ceil(size.kv_bytes_per_token / state.attention_layers / size.kv_shards(devices))
    tokens = _TOKEN_ALIGNMENT * math.ceil(page / (_TOKEN_ALIGNMENT * token))
    fewer, more = sorted((state.layers, state.attention_layers))
    group = more if more < 1.5 * fewer else fewer
    return Blocks(
        group * tokens * token, tokens, math.ceil(state.layers / group), math.ceil(state.attention_layers / group)
    )
