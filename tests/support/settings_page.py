"""docs/reference/settings.md, from the settings themselves. `make docs` writes it, and a test holds it current."""

import ast
import inspect
from itertools import pairwise

from modelyard.settings import Settings

INTRODUCTION = """\
# Settings

You can give a setting as an environment variable or in a TOML file. These two lines have the same effect:

```text
export MODELYARD_KEEP_TOP=10    # in the shell
keep_top = 10                   # in the file
```

The variable is `MODELYARD_<NAME>`, and the key in the file is the name in lower case. If both are set, the variable
wins. The file is the one that `MODELYARD_CONFIG` names, or else `config.toml` in the home folder.

In a variable, write a list as JSON. A size may have a unit, such as `20GiB`. If the file has an unknown key, or a value
is out of range, the command stops and names the setting.

The `HF_*` and `AWS_*` variables have their usual meaning. `CUDA_VISIBLE_DEVICES` limits which GPUs the deployer uses.

The one-machine stack changes some defaults, unless you set them yourself: `LEASE=15`, `DRAIN_TIMEOUT=0` and
`ADMIN_READS_ANY_FOLDER=true`. It also sets `AWS_EC2_METADATA_DISABLED=true`. To use an EC2 instance role, set that
variable to `false`.

| `MODELYARD_` | Default | Meaning |
|---|---|---|
"""


def _default(value):
    if value is None or value == []:
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def _docstrings():
    """pydantic could read them itself, but it would parse the source at every start of a command."""
    groups = [group for group in Settings.__mro__ if group.__module__.startswith("modelyard.")]
    return {
        field.target.id: " ".join(after.value.value.split())
        for group in groups
        for field, after in pairwise(ast.parse(inspect.getsource(group)).body[0].body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def page():
    meanings = _docstrings()
    fields = sorted(Settings.model_fields.items())
    return INTRODUCTION + "".join(
        f"| `{name.upper()}` | {_default(field.default)} | {meanings[name]} |\n" for name, field in fields
    )


if __name__ == "__main__":
    print(page(), end="")
