"""Decides whether engines can apply an adapter exactly, and plans the files in which it is stored alone."""

import hashlib
import math
from dataclasses import dataclass

from modelyard.domain.engines.sizing import ADAPTER_RANKS
from modelyard.errors import SubmissionError
from modelyard_uploader.findings import Layers, Pair, Shard, Tensor, Tokens
from modelyard_uploader.planning.engine_support import takes_adapters
from modelyard_uploader.planning.layout import ShardLayout, header_of
from modelyard_uploader.sources.documents import dump_json
from modelyard_uploader.sources.files import File
from modelyard_uploader.sources.selection import ADAPTER_WEIGHTS, some

ADAPTER_RECIPE_VERSION = 1
"""Raise it with any change to what is stored for the same adapter."""


@dataclass(frozen=True)
class Factor:
    """One stored tensor: its source times `multiplier`, filled up with zeros."""

    source: Tensor
    stored: Tensor
    multiplier: float = 1


@dataclass(frozen=True)
class AdapterLayout:
    """The adapter with one rank and one alpha for all layers. Older versions of vLLM ignore any others."""

    source: File
    rank: int
    config: bytes
    factors: list[Factor]

    @property
    def parameters(self) -> int:
        return sum(math.prod(factor.source.shape) for factor in self.factors)

    @property
    def file(self) -> ShardLayout:
        tensors = [factor.stored for factor in self.factors]
        return ShardLayout(ADAPTER_WEIGHTS[0], Shard(self.source, (), None), tensors, header_of(tensors))

    def address(self, fingerprint: str) -> str:
        """`fingerprint` leaves out adapter_config.json, which holds paths and is not written in a fixed order."""
        multipliers = [factor.multiplier for factor in self.factors]
        recipe = f"adapter {ADAPTER_RECIPE_VERSION} {fingerprint} {multipliers}".encode()
        return hashlib.sha256(recipe + self.config).hexdigest()[:40]


def lay_out(source: File, pairs: list[Pair], base: Layers) -> AdapterLayout:
    if base.kind == "scorer":
        raise not_attachable("its base is a scorer")
    if not takes_adapters(base.architecture):
        raise not_attachable(f"engines attach no adapters to {base.architecture}")
    placed = {_place(pair, base): pair for pair in pairs}
    if len(placed) < len(pairs):
        raise mismatch("it changes one layer twice, under two names")
    rank = max(pair.a.shape[0] for pair in pairs)
    if rank > ADAPTER_RANKS[-1]:
        raise not_attachable(f"its rank is {rank}, and engines take at most {ADAPTER_RANKS[-1]}")
    scale = max(abs(pair.scale) for pair in pairs) or 1
    is_even = all(pair.scale == scale for pair in pairs)
    dtypes = {tensor.dtype for pair in pairs for tensor in (pair.a, pair.b)}
    # Multiplying in 16 bits would lose precision.
    dtype = dtypes.pop() if is_even and len(dtypes) == 1 else "F32"
    factors = []
    for module, pair in sorted(placed.items()):
        name, (rows, columns) = f"base_model.model.{module}", base.linear[module]
        factors.append(Factor(pair.a, Tensor(f"{name}.lora_A.weight", dtype, (rank, columns))))
        factors.append(Factor(pair.b, Tensor(f"{name}.lora_B.weight", dtype, (rows, rank)), pair.scale / scale))
    alpha = float(scale * rank)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": sorted(placed),
        "bias": "none",
        "inference_mode": True,
    }
    return AdapterLayout(source, rank, dump_json(config), factors)


def parameters_per_rank(base: Layers) -> int:
    return sum(rows + columns for rows, columns in base.linear.values())


def require_same_tokens(own: Tokens, base: Tokens, template: str) -> None:
    """An attached adapter is served with the tokenizer and the end tokens of its base."""
    # A trainer often adds a padding token, which no chat uses.
    unused = {token for token in (own.padding, base.padding) if token and token not in template}
    names = (own.added.keys() | base.added.keys()) - unused
    if changed := sorted(name for name in names if own.added.get(name) != base.added.get(name)):
        raise not_attachable(f"its tokenizer adds, removes or changes the tokens {some(changed)}")
    if own.digest != base.digest:
        raise not_attachable("its tokenizer gives other tokens than that of its base")
    if own.ends != base.ends:
        raise not_attachable(f"its end tokens are {sorted(own.ends)}, and those of its base are {sorted(base.ends)}")


def _place(pair: Pair, base: Layers) -> str:
    # An adapter that was trained on the model without its head has shorter names.
    module = next((name for name in (pair.module, f"model.{pair.module}") if name in base.linear), None)
    if module is None:
        raise not_attachable(f"it changes {some([pair.module])}, which is no linear layer of the base's decoder")
    if (shape := (pair.b.shape[0], pair.a.shape[1])) != base.linear[module]:
        raise mismatch(f"it makes {module}.weight {list(shape)}, but the base has {list(base.linear[module])}")
    return module


def not_attachable(cause: str, hint: str = "Set adapter_mode to `auto` or `merge`.") -> SubmissionError:
    return SubmissionError("adapter_not_attachable", f"The adapter cannot be attached: {cause}.", hint)


def mismatch(cause: str) -> SubmissionError:
    hint = "If it was trained on another model than this base, name that model with base_repo."
    return SubmissionError("adapter_mismatch", f"The adapter does not fit its base: {cause}.", hint)
