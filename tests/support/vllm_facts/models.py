"""Which architectures, quantization methods and dtypes the release takes."""

import ast

from tests.support.vllm_facts.source import member

REGISTRY = "vllm.model_executor.models.registry"
QUANTIZATION = "vllm.model_executor.layers.quantization"
_SERVED = ("TEXT_GENERATION", "MULTIMODAL", "SEQUENCE_CLASSIFICATION", "TRANSFORMERS_SUPPORTED")


def architectures(source):
    """The module and the class of each."""
    found = {name: home for table in _SERVED for name, home in source.value(REGISTRY, f"_{table}_MODELS").items()}
    return {
        name: (module if module.startswith("vllm.") else f"vllm.model_executor.models.{module}", model)
        for name, (module, model) in found.items()
    }


def dropped(source):
    return source.value(REGISTRY, "_PREVIOUSLY_SUPPORTED_MODELS") | source.value(REGISTRY, "_OOT_SUPPORTED_MODELS")


def without_float16(source):
    return source.value("vllm.config.model", "_FLOAT16_NOT_SUPPORTED_MODELS")


def methods(source):
    """The least compute capability of each method, and the dtypes in which it computes."""
    left_out = {"online", *source.value(QUANTIZATION, "DEPRECATED_QUANTIZATION_METHODS")}
    return {
        name: (
            ast.literal_eval(_returned(source, config, "get_min_capability")) / 10,
            sorted({_dtype(node) for node in _returned(source, config, "get_supported_act_dtypes").elts}),
        )
        for name, config in sorted(_configs(source).items())
        if name not in left_out
    }


def number_formats(source, method):
    """For GPTQ each pair of bits and symmetry, and for AWQ each number of bits."""
    table = source.attribute(QUANTIZATION, _configs(source)[method], "TYPE_MAP")
    return tuple(ast.literal_eval(key) for key in table.keys)


def _configs(source):
    function = source.find(QUANTIZATION, "get_quantization_config")[1]
    table = member(function, "method_to_config")
    variables = {
        node.target.id: node.value.id
        for node in ast.walk(function)
        if isinstance(node, ast.AnnAssign) and isinstance(node.value, ast.Name)
    }
    return {key.value: variables.get(name.id, name.id) for key, name in zip(table.keys, table.values, strict=True)}


def _returned(source, config, method):
    return source.attribute(QUANTIZATION, config, method).body[-1].value


def _dtype(node):
    return {"half": "float16", "float": "float32"}.get(node.attr, node.attr)
