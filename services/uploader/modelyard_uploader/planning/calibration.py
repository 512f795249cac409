"""How each calibrated scheme is tuned, what that adds to an address, and what it will cost. Pure."""

import hashlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from modelyard.domain.engines.sizing import GIB
from modelyard.domain.submissions.recipe import Recipe
from modelyard_uploader.findings import Shard, Tensor

SEED = 0
MAX_CONVERSATIONS = 512
MAX_TOKENS = 262_144
MAX_LENGTH = 2048
"""The tokens of one conversation."""
PACKED_LENGTH = 256
"""AutoRound needs rows of one length. They have this one, unless a conversation is longer."""


class Tuning(NamedTuple):
    libraries: tuple[str, ...]
    weights: dict[str, Any]
    """Added to compressed-tensors' arguments for the weights. None of them changes the format."""
    options: dict[str, Any]
    """Of llmcompressor's modifier."""


TUNINGS = {
    # Columns are rounded in the order of their activations but stay in their groups, so an engine needs no g_idx.
    "w4a16_gptq": Tuning(
        ("llmcompressor",),
        {"observer": "imatrix_mse"},
        {"actorder": "weight", "dampening_frac": 0.01, "block_size": 32},
    ),
    # Compiling needs a C compiler, which the uploader's image does not have.
    "w4a16_autoround": Tuning(
        ("llmcompressor", "auto-round"), {}, {"iters": 200, "batch_size": 4, "enable_torch_compile": False}
    ),
}

_LIBRARIES_MEMORY = GIB
_CUDA_MEMORY = 2 * GIB


class Speed(NamedTuple):
    """In a second."""

    operations: float
    """Of matrix products."""
    passes: float
    """Weights that are rounded once."""
    columns: float
    """Steps of GPTQ, each of which is a few small operations."""


# Round figures for one core of an AMD EPYC. benchmarks/schemes.py prints the estimate beside the real time.
_CORE = Speed(100e9, 100e6, 4000)
# From the data sheet of an A100, at a fifth of its peak. It has not been measured.
_GPU = Speed(60e12, 20e9, 20_000)
_START_SECONDS = 15


class Demand(NamedTuple):
    """In bytes."""

    model: int
    """What stays in main memory: the weights, and every token's activations between two layers."""
    layer: int
    """What the work on one layer takes, on whichever device does it."""
    scratch: int

    def memory(self, *, on_gpu: bool) -> int:
        return _LIBRARIES_MEMORY + self.model + (0 if on_gpu else self.layer)

    @property
    def gpu_memory(self) -> int:
        return _CUDA_MEMORY + self.layer


def identity_of(scheme: str, versions: str, data: str, recipe: Recipe) -> str:
    """All that decides the weights beside the source's files. Sampling and lengths are not among it."""
    prompting: list[object] = [recipe.formatter.model_dump(mode="json"), recipe.preamble]
    if template := recipe.template_in_use:
        # Trainers add a padding token, which must not keep an adapter from sharing its base.
        sources = template.source + (template.tool_source or "")
        used = {name: value for name, value in template.variables.items() if name in sources}
        prompting = [template.source, template.tool_source, used]
    limits = [MAX_CONVERSATIONS, MAX_TOKENS, MAX_LENGTH, PACKED_LENGTH]
    described = json.dumps([TUNINGS[scheme], SEED, limits, versions, data, prompting], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()


def rows_for(scheme: str, conversations: list[list[int]], context_limit: int | None) -> list[list[int]]:
    """For AutoRound, each row starts with a conversation, as a prompt does, and the next ones fill it up."""
    if scheme != "w4a16_autoround":
        return conversations
    length = max(min(PACKED_LENGTH, context_limit or PACKED_LENGTH), *map(len, conversations))
    rows, start = [], 0
    while start < len(conversations):
        row: list[int] = []
        while len(row) + len(following := conversations[start % len(conversations)]) <= length:
            row, start = row + following, start + 1
        rows.append((row + following)[:length])
    return rows


def layers_of(shards: Sequence[Shard]) -> list[list[Tensor]]:
    """The matrices to quantize, grouped by their names up to the first number."""
    layers: dict[str, list[Tensor]] = defaultdict(list)
    for step in (piece for shard in shards for whole in shard.steps for piece in whole.pieces or [whole]):
        if step.quantizable:
            layers[match[0] if (match := re.match(r".*?\.\d+\.", step.name)) else ""].append(step.source)
    return list(layers.values())


def demand_of(scheme: str, shards: Sequence[Shard], stored_bytes: int, rows: list[list[int]]) -> Demand:
    layers, tensors = layers_of(shards), [step.source for shard in shards for step in shard.steps]
    weights, tokens, length = sum(tensor.size for tensor in tensors), sum(map(len, rows)), max(map(len, rows))
    width = Counter(matrix.shape[1] for layer in layers for matrix in layer).most_common(1)[0][0]
    # GPTQ keeps a layer's input and output. AutoRound keeps both for the source and for the quantized model.
    copies = 2 if scheme == "w4a16_gptq" else 4
    work = max(_work_memory(scheme, layer, length) for layer in layers)
    # The embedding is a step of its own.
    return Demand(weights + copies * tokens * width * 4, max(work, *(t.size for t in tensors)), weights + stored_bytes)


def _work_memory(scheme: str, layer: list[Tensor], length: int) -> int:
    own = sum(matrix.size for matrix in layer)
    shapes = [matrix.shape for matrix in layer]
    if scheme == "w4a16_gptq":
        # A Hessian for each matrix, and the float32 copies that inverting one and rounding its matrix take.
        hessians = sum(4 * columns**2 for _, columns in shapes)
        copies = max(16 * columns**2 + 32 * rows * columns + 16 * length * (rows + columns) for rows, columns in shapes)
        return own + hessians + copies
    # For each weight its offset, the best one so far, a gradient and what the backward pass keeps, all in float32.
    batch: int = TUNINGS[scheme].options["batch_size"] * length
    return own + sum(48 * rows * columns + 16 * batch * (rows + columns) for rows, columns in shapes)


def seconds_for(scheme: str, shards: Sequence[Shard], rows: list[list[int]], cores: int | None) -> int:
    """A rough figure, without the download. `cores` is None on a GPU."""
    speed = Speed(_CORE.operations * cores, _CORE.passes * cores**0.5, _CORE.columns) if cores else _GPU
    shapes = [matrix.shape for layer in layers_of(shards) for matrix in layer]
    weights, tokens = sum(a * b for a, b in shapes), sum(map(len, rows))
    if scheme == "w4a16_gptq":
        # Two passes of the data, the Hessians, their inverses and the spreading of each column's error.
        operations = 4 * tokens * weights + sum((2 * tokens + 2 * b + a) * b**2 for a, b in shapes)
        passes, steps = 20 * weights, sum(columns for _, columns in shapes)
    else:
        options = TUNINGS[scheme].options
        operations = weights * (4 * tokens + 6 * options["iters"] * options["batch_size"] * len(rows[0]))
        passes, steps = 3 * options["iters"] * weights, 0
    return round(_START_SECONDS + operations / speed.operations + passes / speed.passes + steps / speed.columns)
