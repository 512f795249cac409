"""Reads what a PEFT LoRA adapter holds from its config and the names of its tensors, without a look at its base."""

import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

from modelyard.errors import SubmissionError
from modelyard_uploader.findings import PLAIN_FLOATS, Pair, Tensor
from modelyard_uploader.planning.attachment import mismatch
from modelyard_uploader.sources.selection import some

_FACTOR = re.compile(
    r"(.+?)((?:\.base_layer)*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?"
)
_TOKENS = re.compile(r"(.+)\.trainable_tokens_delta(?:\.default)?")
_WRAPPERS = re.compile(r"(?<=\.)(?:base_layer|token_adapter|original_module|modules_to_save(?:\.default)?)\.")
# A trained model does not compute with these.
_ONLY_FOR_TRAINING = re.compile(r"\.(lora_velora_|lora_monteclora_|trainable_tokens_original)")
# Each changes what the adapter computes in a way that a merge by `B @ A` would miss.
_UNMERGEABLE = (
    "layer_replication",
    "alora_invocation_tokens",
    "lora_bias",
    "use_qalora",
    "arrow_config",
    "use_bdlora",
    "kasa_config",
)
_ALTERS_THE_BASE = re.compile(r"pissa|olora|corda|astra|loftq|lora_ga")
_MERGE_IT_YOURSELF = "Merge it yourself with PEFT's `merge_and_unload`, and submit the result."


class Factors(NamedTuple):
    a: Tensor
    b: Tensor
    magnitude: Tensor | None
    is_embedding: bool


class Lora:
    """All names are those of the model that was trained, without PEFT's wrappers."""

    def __init__(self, config: dict[str, Any], tensors: list[Tensor]) -> None:
        _require_plain_lora(config)
        if not tensors:
            raise unsupported("its weights file holds no tensors")
        self.config = config
        self.whole: dict[str, Tensor] = {}
        """The tensors that take the place of the base's."""
        self.frozen: dict[str, Tensor] = {}
        """The base's tensors as they were in training. PEFT saves the embedding and the head, if it saves any."""
        self.tokens: dict[str, Tensor] = {}
        """By module: the rows that `trainable_token_indices` trained."""
        found: dict[str, dict[int, dict[str, Tensor]]] = defaultdict(lambda: defaultdict(dict))
        copied = self._names("modules_to_save")
        for tensor in (tensor for tensor in tensors if not _ONLY_FOR_TRAINING.search(tensor.name)):
            wrapped = tensor.name.removeprefix("base_model.model.")
            name = _WRAPPERS.sub("", wrapped)
            if ".original_module." in wrapped:
                self.frozen[name] = tensor
            elif factor := _FACTOR.fullmatch(wrapped):
                module = _WRAPPERS.sub("", f"{factor[1]}.").removesuffix(".")
                found[module][factor[2].count(".")][factor[3]] = tensor
            elif tokens := _TOKENS.fullmatch(name):
                self.tokens[tokens[1]] = tensor
            elif ".lora_" in name:
                raise unsupported(f"it has {some([name])}, which belongs to an unknown variant of LoRA")
            else:
                self.whole[name] = tensor
                if ".modules_to_save." not in wrapped and not any(f".{module}." in f".{name}" for module in copied):
                    self.frozen.setdefault(name, tensor)
        self.factors = {
            module: [_factors(module, nested[depth]) for depth in sorted(nested, reverse=True)]
            for module, nested in found.items()
        }
        """By module. PEFT wraps a module once for each parameter that it targets, and the first is the innermost."""

    @property
    def labels(self) -> int | None:
        """The size of the head, if the adapter turns its base into a scorer."""
        heads = (
            one for name, one in self.whole.items() if re.fullmatch(r"(score|classifier)(\.out_proj)?\.weight", name)
        )
        return next((head.shape[0] for head in heads if head.shape), None)

    def pairs(self) -> list[Pair] | str:
        """All of the adapter as pairs of factors, or else what more it holds."""
        if self.labels:
            return "it has a classification head, which makes the model a scorer"
        if self.whole:
            return f"it holds whole tensors, such as {some([next(iter(self.whole))])}, beside its LoRA factors"
        if self.tokens:
            return "it holds trained tokens (trainable_token_indices)"
        if self.config.get("target_parameters"):
            return "it changes parameters rather than layers (target_parameters)"
        pairs = []
        for module, (factors, *more) in sorted(self.factors.items()):
            if more:
                raise mismatch(f"it changes {module} twice")
            if factors.magnitude:
                return "it uses DoRA"
            if factors.is_embedding:
                return f"it changes the embedding {some([module])}"
            if odd := {factors.a.dtype, factors.b.dtype} - set(PLAIN_FLOATS):
                return f"its tensors are {min(odd)}"
            pairs.append(Pair(module, factors.a, factors.b, self.scale(module, factors.a.shape[0])))
        if not pairs:
            raise unsupported("its weights file holds nothing that was trained")
        return pairs

    def targeted_parameters(self, module: str) -> set[str]:
        """The parameters that `target_parameters` selects, if the module has them."""
        named = ((target, f"{module}.{target.rpartition('.')[2]}") for target in self._names("target_parameters"))
        return {name for target, name in named if f".{name}".endswith(f".{target}")}

    def token_indices(self, *modules: str) -> tuple[int, ...]:
        """Those of the first of these modules that has any."""
        given = self.config.get("trainable_token_indices")
        if isinstance(given, dict):
            own = (given[key] for module in modules for key in given if f".{module}".endswith(f".{key}"))
            given = next(own, None)
        if not isinstance(given, list) or not given or not all(type(index) is int and index >= 0 for index in given):
            raise unsupported(f"adapter_config.json's trainable_token_indices has no token ids for {modules[0]}")
        return tuple(given)

    def scale(self, target: str, rank: int) -> float:
        alpha = self._number("lora_alpha", "alpha_pattern", target)
        return alpha / (math.sqrt(rank) if self.config.get("use_rslora") else rank)

    def stated_rank(self, target: str) -> int:
        if (rank := int(self._number("r", "rank_pattern", target))) < 1:
            raise unsupported(f"adapter_config.json makes r {rank}")
        return rank

    def _number(self, key: str, exceptions: str, target: str) -> float:
        try:
            patterns = (self.config.get(exceptions) or {}).items()
            own = (value for pattern, value in patterns if re.fullmatch(rf"(.*\.)?({pattern})", target))
            number = float(next(own, self.config.get(key, 8)))
        except (re.error, TypeError, ValueError, AttributeError, OverflowError):
            raise unsupported(f"adapter_config.json's {key} or {exceptions} cannot be read") from None
        if not math.isfinite(number):
            raise unsupported(f"adapter_config.json makes {key} {number}")
        return number

    def _names(self, key: str) -> list[str]:
        given = self.config.get(key) or []
        if not isinstance(given, list) or not all(isinstance(name, str) for name in given):
            raise unsupported(f"adapter_config.json's {key} is not a list of names")
        return given


def unsupported(cause: str, hint: str = _MERGE_IT_YOURSELF) -> SubmissionError:
    return SubmissionError("unsupported_adapter", f"The adapter cannot be merged: {cause}.", hint)


def _require_plain_lora(config: dict[str, Any]) -> None:
    if str(config.get("peft_type", "LORA")).upper() != "LORA":
        raise unsupported(f"adapter_config.json's peft_type is {str(config['peft_type'])[:50]}, not LORA")
    if (task := config.get("task_type")) in ("TOKEN_CLS", "QUESTION_ANS"):
        hint = "Modelyard serves adapters whose task_type is CAUSAL_LM or SEQ_CLS."
        raise unsupported(f"adapter_config.json's task_type is {task}, whose head scores each token", hint)
    if option := next((key for key in _UNMERGEABLE if config.get(key)), None):
        raise unsupported(f"adapter_config.json sets {option}")
    if _ALTERS_THE_BASE.match(str(config.get("init_lora_weights")).lower()):
        raise unsupported("adapter_config.json's init_lora_weights means that it was trained on an altered base")


def _factors(module: str, found: dict[str, Tensor]) -> Factors:
    a, b = (found.get(side) or found.get(f"embedding_{side}") for side in "AB")
    if a and len(a.shape) > 2:
        raise unsupported(f"it changes {module}, which is a convolution")
    if a is None or b is None or len(a.shape) != 2 or len(b.shape) != 2 or not 0 < a.shape[0] == b.shape[1]:
        raise mismatch(f"its lora_A and lora_B for {module} are not two matrices of one rank")
    return Factors(a, b, found.get("magnitude_vector"), "embedding_A" in found)
