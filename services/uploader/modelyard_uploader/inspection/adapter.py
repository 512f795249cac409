"""How a PEFT LoRA adapter changes its base: low-rank deltas to some tensors, and whole new copies of others."""

import math
import re
from collections import defaultdict
from typing import Any

from modelyard.errors import SubmissionError
from modelyard_uploader.findings import PLAIN_FLOATS, Delta, Pair, Step, Tensor
from modelyard_uploader.inspection.shapes import Skeleton
from modelyard_uploader.planning.attachment import mismatch
from modelyard_uploader.sources.selection import some

_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(?:\.default)?(?:\.weight)?")
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(?:base_layer|modules_to_save(?:\.default)?)\.")
# Each changes what the adapter computes in a way that a merge by `B @ A` would miss.
_UNMERGEABLE = (
    "target_parameters",
    "trainable_token_indices",
    "layer_replication",
    "alora_invocation_tokens",
    "lora_bias",
    "use_qalora",
    "arrow_config",
    "use_bdlora",
)
_MERGE_IT_YOURSELF = "Merge it yourself with PEFT's `merge_and_unload`, and submit the result."


class Lora:
    def __init__(self, config: dict[str, Any], tensors: list[Tensor]) -> None:
        if str(config.get("peft_type", "LORA")).upper() != "LORA":
            raise unsupported(f"adapter_config.json's peft_type is {str(config['peft_type'])[:50]}, not LORA")
        if option := next((key for key in _UNMERGEABLE if config.get(key)), None):
            raise unsupported(f"adapter_config.json sets {option}")
        if re.match(r"pissa|olora|corda|loftq|lora_ga", str(config.get("init_lora_weights")).lower()):
            raise unsupported("adapter_config.json's init_lora_weights means that it was trained on an altered base")
        self._config = config
        self._factors: dict[str, dict[str, Tensor]] = defaultdict(dict)
        self.replacements: list[Step] = []
        for tensor in tensors:
            name = _WRAPPERS.sub("", tensor.name)
            if factor := _FACTOR.fullmatch(name):
                self._factors[factor[1]][factor[2]] = tensor
            else:
                # Found by name in the fetched copy, whatever its format.
                self.replacements.append(Step(tensor._replace(start=0), name))
        if not tensors:
            raise unsupported("its weights file holds no tensors")

    @property
    def labels(self) -> int | None:
        """The size of the head, if the adapter turns its base into a scorer."""
        heads = (
            step for step in self.replacements if re.fullmatch(r"(score|classifier)(\.out_proj)?\.weight", step.name)
        )
        return next((step.source.shape[0] for step in heads if step.source.shape), None)

    def embedding_rows(self, skeleton: Skeleton) -> int | None:
        saved = (step for step in self.replacements if skeleton.key(step.name) == skeleton.embedding)
        return next((step.source.shape[0] for step in saved if step.source.shape), None)

    def apply(self, skeleton: Skeleton, base: list[list[Step]]) -> list[list[Step]]:
        """The steps for each of the base's files, and then those for the adapter's own."""
        base = self._with_own_head(skeleton, base)
        names = {_identity(skeleton, step.name): step.name for steps in base for step in steps}
        own = []
        for step in self.replacements:
            if skeleton.place(step.name) is None:
                raise mismatch(f"it has {step.source.name}, which the base model does not have")
            own.append(step._replace(name=names.get(_identity(skeleton, step.name), step.name)))
        replaced = {step.name for step in own}
        files = [[step for step in steps if step.name not in replaced] for steps in base] + [own]

        waiting = {_identity(skeleton, f"{module}.weight"): module for module in self._factors}
        for steps in files:
            for number, step in enumerate(steps):
                if module := waiting.pop(_identity(skeleton, step.name), None):
                    steps[number] = step._replace(delta=self._delta(module, skeleton, step))
        if waiting:
            raise mismatch(f"it changes {next(iter(waiting.values()))}, which the base does not have")
        return files

    def _with_own_head(self, skeleton: Skeleton, base: list[list[Step]]) -> list[list[Step]]:
        """An adapter changes a tied embedding and head separately, so each needs a tensor of its own."""
        touched = {skeleton.key(f"{module}.weight") for module in self._factors}
        touched |= {skeleton.key(step.name) for step in self.replacements}
        keys = {skeleton.key(step.name): step for steps in base for step in steps}
        embedding = keys.get(skeleton.embedding)
        if not skeleton.has_tied_head or skeleton.head is None or skeleton.head in keys or embedding is None:
            return base
        resized = self.embedding_rows(skeleton) not in (None, embedding.source.shape[0])
        stays_tied = skeleton.embedding not in touched or resized or self._config.get("ensure_weight_tying")
        if skeleton.head not in touched and stays_tied:
            return base
        head = embedding._replace(name=skeleton.head)
        return [[new for step in steps for new in ([step, head] if step is embedding else [step])] for steps in base]

    def pairs(self) -> list[Pair] | str:
        """All of the adapter as pairs of factors, or else what more it holds."""
        if self.labels:
            return "it has a classification head, which makes the model a scorer"
        if self.replacements:
            return f"it holds whole tensors, such as {some([self.replacements[0].name])}, beside its LoRA factors"
        pairs = []
        for module, factors in sorted(self._factors.items()):
            if "magnitude_vector" in factors:
                return "it uses DoRA"
            if factors.keys() - {"A", "B"}:
                return f"it changes the embedding {some([module])}"
            a, b = self._matrices(module)
            if odd := {a.dtype, b.dtype} - set(PLAIN_FLOATS):
                return f"its tensors are {min(odd)}"
            pairs.append(Pair(module, a, b, self._scale(module, a.shape[0])))
        return pairs

    def _matrices(self, module: str) -> tuple[Tensor, Tensor]:
        factors = self._factors[module]
        a, b = (factors.get(side) or factors.get(f"embedding_{side}") for side in "AB")
        if a is None or b is None or len(a.shape) != 2 or len(b.shape) != 2 or not 0 < a.shape[0] == b.shape[1]:
            raise mismatch(f"its lora_A and lora_B for {module} are not two matrices of one rank")
        return a, b

    def _delta(self, module: str, skeleton: Skeleton, step: Step) -> Delta:
        factors, (a, b) = self._factors[module], self._matrices(module)
        # By the layer's type, as PEFT does whatever fan_in_fan_out says.
        transposed = (
            "embedding_A" in factors or type(skeleton.owner(skeleton.key(step.name) or "")).__name__ == "Conv1D"
        )
        shape = (a.shape[1], b.shape[0]) if transposed else (b.shape[0], a.shape[1])
        if shape != step.source.shape:
            raise mismatch(f"it makes {step.name} {list(shape)}, but the base has {list(step.source.shape)}")
        magnitude = factors.get("magnitude_vector")
        if magnitude and (transposed or magnitude.shape != shape[:1]):
            raise unsupported(f"it uses DoRA on {module}, which is not a linear layer")
        return Delta(a.name, b.name, self._scale(module, a.shape[0]), transposed, magnitude.name if magnitude else None)

    def _scale(self, module: str, rank: int) -> float:
        if not math.isfinite(alpha := self._alpha(module)):
            raise unsupported(f"adapter_config.json makes lora_alpha {alpha}")
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _alpha(self, module: str) -> float:
        try:
            patterns = (self._config.get("alpha_pattern") or {}).items()
            own = (alpha for pattern, alpha in patterns if re.fullmatch(rf"(.*\.)?({pattern})", module))
            return float(next(own, self._config.get("lora_alpha", 8)))
        except (re.error, TypeError, ValueError, AttributeError):
            raise unsupported("adapter_config.json's lora_alpha or alpha_pattern cannot be read") from None


def unsupported(cause: str, hint: str = _MERGE_IT_YOURSELF) -> SubmissionError:
    return SubmissionError("unsupported_adapter", f"The adapter cannot be merged: {cause}.", hint)


def _identity(skeleton: Skeleton, name: str) -> str:
    """The adapter may have been saved by another version of transformers than the base, under other names."""
    place = skeleton.place(name)
    return place.key if place and not place.converter else name
