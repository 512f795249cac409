"""Reads a checkpoint's `quantization_config` as vLLM does, to refuse before the upload what vLLM would refuse after."""

from typing import Any

from modelyard.domain import vllm_release

_ORDERED_GROUPS = "its groups are in activation order"
_GPTQ = ("gptq", "gptq_marlin", "auto_gptq")
_AWQ = ("awq", "awq_marlin", "auto_awq")


def modelopt_method(stated: dict[str, Any]) -> str:
    """ModelOpt gives all its formats one name, but they run on different GPUs."""
    inner = stated.get("quantization")
    algorithm = str((inner if isinstance(inner, dict) else stated).get("quant_algo")).upper()
    names = {"FP4": "fp4", "MXFP8": "mxfp8", "INT8_PB_WO": "int8", "MIXED_PRECISION": "mixed"}
    return next((f"modelopt_{name}" for part, name in names.items() if part in algorithm), "modelopt")


def is_method(method: str) -> bool:
    return {"auto-round": "inc"}.get(method, method) in vllm_release.METHODS


def refused_option(method: str, stated: dict[str, Any]) -> str | None:
    """Why vLLM does not load this checkpoint, although it has the method."""
    if method in _GPTQ:
        return _gptq(stated)
    if method in _AWQ:
        return _awq(stated)
    return _compressed_tensors(stated) if method == "compressed-tensors" else None


def _gptq(stated: dict[str, Any]) -> str | None:
    if missing := [key for key in ("bits", "group_size", "desc_act", "sym") if key not in stated]:
        return f"it does not state {missing[0]}"
    rules = [rule for pattern, rule in _objects(stated.get("dynamic")).items() if not pattern.startswith("-:")]
    for layers in (stated | rule for rule in ({}, *rules)):
        # With one group for a whole row, the order has no effect.
        if layers["desc_act"] and layers["group_size"] != -1:
            return f"{_ORDERED_GROUPS} (desc_act)"
        if (layers["bits"], layers["sym"]) not in vllm_release.GPTQ_FORMATS:
            formats = (f"{bits} {'' if sym else 'a'}symmetric bits" for bits, sym in vllm_release.GPTQ_FORMATS)
            return f"its weights do not have {' or '.join(formats)}"
    return None


def _awq(stated: dict[str, Any]) -> str | None:
    for keys in (("bits", "w_bit"), ("group_size", "q_group_size"), ("zero_point",)):
        if stated.keys().isdisjoint(keys):
            return f"it does not state {keys[0]}"
    if stated.get("w_bit", stated.get("bits")) not in vllm_release.AWQ_BITS:
        return f"its weights do not have {' or '.join(map(str, vllm_release.AWQ_BITS))} bits"
    return None


def _compressed_tensors(stated: dict[str, Any]) -> str | None:
    parts = (part for group in _objects(stated.get("config_groups")).values() for part in _objects(group).values())
    if any(str(part.get("actorder")).lower() in ("group", "dynamic", "true") for part in parts):
        return f"{_ORDERED_GROUPS} (actorder)"
    return "it has a sparsity_config" if _objects(stated).get("sparsity_config", {}).get("targets") else None


def _objects(value: object) -> dict[str, dict[str, Any]]:
    """The members of a JSON object that are objects too."""
    return {key: one for key, one in value.items() if isinstance(one, dict)} if isinstance(value, dict) else {}
