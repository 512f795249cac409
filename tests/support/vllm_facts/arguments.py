"""The flags and the environment variables of the release's server.

vLLM makes most flags from the annotations of its config classes, in `_compute_kwargs`. This follows the same rules.
"""

import ast

from tests.support.vllm_facts.source import calls

_ENGINE = "vllm.engine.arg_utils"
_SERVER = "vllm.entrypoints.common.cli_args"
_STREAMER = "vllm.model_executor.model_loader.runai_streamer_loader"
_COLLECTIONS = ("list", "tuple", "set")
_PLAIN = ("bool", "int", "float", "str", "dict", "None")


def flags(source):
    """Each flag's `type`, and if it has them its `aliases`, `choices`, `keys`, bounds and `many` for several values."""
    found = {
        f"--{name.replace('_', '-')}": _of_field(source, *field)
        for name, field in source.fields(_SERVER, "FrontendArgs").items()
    }
    for function in (
        source.find(_SERVER, "make_arg_parser")[1],
        source.attribute(_ENGINE, "EngineArgs", "add_cli_args"),
        source.attribute(_ENGINE, "AsyncEngineArgs", "add_cli_args"),
    ):
        variables = {
            ast.unparse(node.targets[0]): node.value for node in ast.walk(function) if isinstance(node, ast.Assign)
        }
        for call in calls(function, "add_argument"):
            name, *aliases = sorted((word.value for word in call.args), key=lambda word: not word.startswith("--"))
            if name.startswith("--"):
                found[name] = _of_call(source, call, variables) | ({"aliases": aliases} if aliases else {})
    # These two are checked only when the model loads.
    found["--load-format"]["choices"] = sorted(source.value("vllm.model_executor.model_loader", "LoadFormats"))
    [keys] = (
        node.value
        for node in ast.walk(source.tree(_STREAMER))
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "allowed_keys"
    )
    found["--model-loader-extra-config"]["keys"] = sorted(ast.literal_eval(keys))
    return dict(sorted(found.items()))


def variables(source):
    """Each variable's choices, or None if it takes any value."""
    table = source.find("vllm.envs", "environment_variables")[1]
    found = {}
    for key, reader in zip(table.keys, table.values, strict=True):
        options = next((call.args[2] for call in calls(reader, "env_with_choices") if len(call.args) > 2), None)
        found[key.value] = sorted(ast.literal_eval(options)) if isinstance(options, ast.List) else None
    return dict(sorted(found.items()))


def _of_call(source, call, variables):
    options = {keyword.arg: keyword.value for keyword in call.keywords}
    if (spread := options.get(None)) is not None:
        return _of_field(source, *_field_behind(source, spread, variables))
    if any(word in ast.unparse(options.get("action", ast.Constant(""))) for word in ("store_", "BooleanOptional")):
        return {"type": "bool"}
    kind = ast.unparse(options.get("type", ast.Name("str")))
    return {"type": kind if kind in _PLAIN else "str"} | ({"many": True} if "nargs" in options else {})


def _field_behind(source, node, variables):
    """From `**cache_kwargs["block_size"]`, where `cache_kwargs = get_kwargs(CacheConfig)`."""
    match node:
        case ast.Name(id=name):
            return _field_behind(source, variables[name], variables)
        case ast.Dict(keys=[None, *_], values=[first, *_]):
            return _field_behind(source, first, variables)
        case ast.Subscript(value=owner, slice=ast.Constant(value=field)):
            [config] = variables.get(ast.unparse(owner), owner).args
            return source.fields(_ENGINE, config.id)[field]
    raise LookupError(f"No config field is behind {ast.unparse(node)}")


def _of_field(source, module, field):
    hints = list(_hints(source, module, field.annotation))
    kinds = {kind for kind, _ in hints}
    if "class" in kinds:
        return {"type": "dict", "keys": sorted({key for kind, keys in hints if kind == "class" for key in keys})}
    if "bool" in kinds:
        return {"type": "bool"}
    if "literal" in kinds:
        choices = sorted({choice for kind, choices in hints if kind == "literal" for choice in choices})
        return {"type": type(choices[0]).__name__} | ({} if "str" in kinds else {"choices": list(map(str, choices))})
    if kinds & {*_COLLECTIONS}:
        return {"type": "str", "many": True}
    bounds = {
        keyword.arg: keyword.value.value
        for call in calls(field, "Field")
        for keyword in call.keywords
        if keyword.arg in ("gt", "ge", "lt", "le") and isinstance(keyword.value, ast.Constant)
    }
    return {"type": next((kind for kind in ("int", "float", "dict") if kind in kinds), "str")} | bounds


def _hints(source, module, node):
    """The members of a union: a kind, and for a `Literal` its options or for a config class its fields."""
    name = ast.unparse(node).partition("[")[0]
    match node:
        case ast.BinOp(left=left, right=right):
            yield from _hints(source, module, left)
            yield from _hints(source, module, right)
        case ast.Subscript(slice=inner):
            parts = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            if name == "Literal":
                yield "literal", [part.value for part in parts if getattr(part, "value", None) is not None]
                for part in parts:
                    yield from _hints(source, module, part) if isinstance(part, ast.Name) else ()
            elif name in ("Annotated", "SkipValidation", "Optional", "Union"):
                for part in parts if name == "Union" else parts[:1]:
                    yield from _hints(source, module, part)
            else:
                yield name, None
        case ast.Name() if name not in _PLAIN + _COLLECTIONS:
            try:
                home, found = source.find(module, name)
            except LookupError:
                yield "other", None
            else:
                if not isinstance(found, ast.ClassDef):
                    yield from _hints(source, home, found)
                else:
                    yield ("class", source.fields(home, name)) if found.decorator_list else ("other", None)
        case _:
            yield name, None
