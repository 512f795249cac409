"""docs/reference/settings.md, from the settings themselves. `make docs` writes it, and a test holds it current."""

from modelyard.settings import Settings

INTRODUCTION = """\
# Settings

A setting is read from the variable `MODELYARD_<NAME>`, else from a TOML file, in which its key is the name in lower
case. The file is `MODELYARD_CONFIG`, or `config.toml` in the home. Lists are written as JSON in a variable, and sizes
may have a unit. An unknown key in the file, or a value out of range, stops the command with its name.

`HF_*` and `AWS_*` mean what they usually do. `CUDA_VISIBLE_DEVICES` limits the GPUs that the deployer hands out.

Unless you set them, the one-machine stack runs with `LEASE=15`, `DRAIN_TIMEOUT=0` and `ADMIN_READS_ANY_FOLDER=true`,
and with `AWS_EC2_METADATA_DISABLED=true`; set that to `false` to use an instance role.

| `MODELYARD_` | Default | Meaning |
|---|---|---|
"""


def _default(value):
    if value is None or value == []:
        return ""
    return f"`{str(value).lower() if isinstance(value, bool) else value}`"


def page():
    fields = sorted(Settings.model_fields.items())
    return INTRODUCTION + "".join(
        f"| `{name.upper()}` | {_default(field.default)} | {field.description} |\n" for name, field in fields
    )


if __name__ == "__main__":
    print(page(), end="")
