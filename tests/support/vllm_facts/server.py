"""What the release's server takes over HTTP, and what it writes to its output."""

import ast
import re

from tests.support.vllm_facts.source import calls

_REQUESTS = {
    "/classify": ("vllm.entrypoints.pooling.classify.protocol", "ClassificationCompletionRequest"),
    "/v1/completions": ("vllm.entrypoints.openai.completion.protocol", "CompletionRequest"),
    "/v1/load_lora_adapter": ("vllm.entrypoints.serve.lora.protocol", "LoadLoRAAdapterRequest"),
    "/v1/unload_lora_adapter": ("vllm.entrypoints.serve.lora.protocol", "UnloadLoRAAdapterRequest"),
}
# The code that starts an engine on an NVIDIA GPU or a CPU.
_START = ("vllm.config", "vllm.v1.core", "vllm.v1.engine.core", "vllm.v1.worker", "vllm.platforms.cuda")
# Wider than what Modelyard recognizes, so that a new or reworded error shows up and has to be given an owner.
_SHORTAGE = (
    r"(?i:out of memory|(available|free|enough|insufficient) (\w+ ){0,2}(memory|cache)|more (\w+ )?memory|device type)"
)
_TIMING = r"(oading|warmup model\)|weights) took"


def routes(source):
    """Each route, with the fields of its request if Modelyard sends it one."""
    found = {
        call.args[0].value: []
        for function in source.nodes(ast.AsyncFunctionDef, r"@router\.(get|post)", "vllm.entrypoints")
        for decorator in function.decorator_list
        for call in (*calls(decorator, "get"), *calls(decorator, "post"))
        if call.args and isinstance(call.args[0], ast.Constant)
    }
    for path, request in _REQUESTS.items():
        found[path].extend(sorted(source.fields(*request)))
    return dict(sorted(found.items()))


def metrics(source):
    """Without the `_total` that Prometheus adds to a counter's name."""
    names = (node.value for node in source.nodes(ast.keyword, 'name="vllm:', "vllm.v1.metrics") if node.arg == "name")
    return sorted({name.value for name in names if isinstance(name, ast.Constant)})


def errors(source):
    """The errors about memory and devices with which an engine may fail to start. `{}` stands for a value."""
    raised = (node.exc for node in source.nodes(ast.Raise, _SHORTAGE, *_START) if isinstance(node.exc, ast.Call))
    texts = {f"{ast.unparse(call.func)}: {_template(call.args[0])}" for call in raised if call.args}
    return sorted(text for text in texts if re.search(_SHORTAGE, text))


def timings(source):
    """The log lines that say how long a part of the start took, as formats for `%`."""
    texts = source.nodes(ast.Constant, _TIMING, *_START, "vllm.model_executor.model_loader")
    return sorted({node.value for node in texts if isinstance(node.value, str) and re.search(_TIMING, node.value)})


def _template(node):
    match node:
        case ast.Constant(value=str(text)):
            return text
        case ast.JoinedStr(values=parts):
            return "".join(map(_template, parts))
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _template(left) + _template(right)
    return "{}"
