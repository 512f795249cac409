"""Finds the base's parameter for each pair of an adapter's factors, and the way in which their product is added."""

import re

from modelyard_uploader.findings import Delta
from modelyard_uploader.inspection.adapter import Factors, Lora, unsupported
from modelyard_uploader.inspection.shapes import Skeleton
from modelyard_uploader.planning.attachment import mismatch


def deltas_of(lora: Lora, skeleton: Skeleton) -> dict[str, Delta]:
    """By the name that the changed tensor has in the base's model."""
    order = {key: number for number, key in enumerate(skeleton.parameters)}
    deltas: dict[str, Delta] = {}
    for module, nested in lora.factors.items():
        keys = {name: skeleton.key(skeleton.full_name(name)) for name in lora.targeted_parameters(module)}
        places = {name: order[key] for name, key in keys.items() if key is not None and key in order}
        targets = sorted(places, key=places.__getitem__) or [f"{module}.weight"]
        if skeleton.place(skeleton.full_name(targets[0])) is None:
            raise mismatch(f"it changes {module}, which the base does not have")
        if len(targets) != len(nested):
            raise mismatch(f"it changes {len(nested)} parameters of {module}, but its config names {len(targets)}")
        for target, factors in zip(targets, nested, strict=True):
            if (name := skeleton.full_name(target)) in deltas:
                raise mismatch("it changes one layer twice, under two names")
            deltas[name] = (_of_parameter if places else _of_layer)(lora, skeleton, target, factors)
    return deltas


def head_rank(lora: Lora, skeleton: Skeleton, module: str) -> int | None:
    """With `ensure_weight_tying`, a head has the embedding's factors, but PEFT scales them by the head's own rank.

    None if the module is no such head, or if the two ranks are the same.
    """
    is_head = skeleton.has_tied_head and skeleton.key(skeleton.full_name(f"{module}.weight")) == skeleton.head
    if not (is_head and lora.config.get("ensure_weight_tying")):
        return None
    return rank if (rank := lora.stated_rank(module)) != lora.factors[module][0].a.shape[0] else None


def _of_layer(lora: Lora, skeleton: Skeleton, target: str, factors: Factors) -> Delta:
    a, b, magnitude, is_embedding = factors
    module, owner = target.removesuffix(".weight"), skeleton.owner(skeleton.key(skeleton.full_name(target)) or "")
    # By the layer's type, as PEFT does whatever fan_in_fan_out says.
    transposed = is_embedding or type(owner).__name__ == "Conv1D"
    shape = (a.shape[1], b.shape[0]) if transposed else (b.shape[0], a.shape[1])
    if magnitude and (transposed or magnitude.shape != shape[:1]):
        raise unsupported(f"it uses DoRA on {module}, which is not a linear layer")
    scale = lora.scale(module, head_rank(lora, skeleton, module) or a.shape[0])
    return Delta(a.name, b.name, scale, transposed, shape, magnitude and magnitude.name)


def _of_parameter(lora: Lora, skeleton: Skeleton, target: str, factors: Factors) -> Delta:
    a, b, key = factors.a, factors.b, skeleton.key(skeleton.full_name(target)) or ""
    wanted, product = tuple(skeleton.parameters[key].shape), (b.shape[0], a.shape[1])
    if len(wanted) != 3:
        return Delta(a.name, b.name, lora.scale(target, a.shape[0]), False, product)
    experts = wanted[0]
    if a.shape[0] % experts or wanted[1:] not in (product, product[::-1]):
        shapes = f"{list(a.shape)} and {list(b.shape)}"
        raise mismatch(f"its lora_A and lora_B for {target} are {shapes}, but the base has {list(wanted)}")
    transposed = product != wanted[1:]
    if product == product[::-1]:
        transposed = _transposes_square(lora, bool(getattr(skeleton.owner(key), "is_transposed", False)))
    return Delta(a.name, b.name, lora.scale(target, a.shape[0] // experts), transposed, wanted)


def _transposes_square(lora: Lora, is_transposed: bool) -> bool:
    """PEFT has twice changed which way round it adds to stacked experts, and square matrices do not show the way."""
    stated = str(lora.config.get("peft_version") or "0.17.0")
    version = tuple(map(int, re.findall(r"\d{1,9}", stated)[:3]))
    if len(version) < 3 or ("dev" in stated and (0, 18, 1) < version <= (0, 19, 1)):
        raise unsupported(f"its experts are square, and peft_version {stated[:50]!r} does not tell rows from columns")
    if version < (0, 19, 0):
        return True
    return not is_transposed if version == (0, 19, 0) else is_transposed
