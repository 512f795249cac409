"""The Python source in the wheel of the release that pyproject.toml pins, as syntax trees."""

import ast
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

REPOSITORY = Path(__file__).parents[3]


def pinned_version():
    return re.search(r'"vllm==([\w.]+)', (REPOSITORY / "pyproject.toml").read_text())[1]


def pinned_source():
    with TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
        # The same wheel on every machine. Building from an sdist would run vLLM's code.
        wheel = ["--only-binary", ":all:", "--platform", "manylinux_2_28_x86_64", f"vllm=={pinned_version()}"]
        subprocess.run([*pip, *wheel], check=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as archive:
            return Source({name: archive.read(name).decode() for name in archive.namelist() if _is_read(name)})


def _is_read(name):
    return name.endswith((".py", ".dist-info/METADATA")) and "/third_party/" not in name


class Source:
    """A module is named as for an import. A name that has gone raises LookupError, so no fact is silently empty."""

    def __init__(self, files):
        [self.metadata] = (text for name, text in files.items() if name.endswith("/METADATA"))
        names = {name: name.removesuffix(".py").replace("/", ".") for name in files if name.endswith(".py")}
        self.texts = {module.removesuffix(".__init__"): files[name] for name, module in names.items()}
        self._packages = {module.removesuffix(".__init__") for module in names.values() if module.endswith("__init__")}
        self._trees = {}

    def tree(self, module):
        if module not in self._trees:
            self._trees[module] = ast.parse(self.texts[module])
        return self._trees[module]

    def nodes(self, kind, pattern, *packages):
        """Parsing takes most of the time, so only modules whose text has the pattern are parsed."""
        for module, text in sorted(self.texts.items()):
            if module.startswith(packages) and re.search(pattern, text):
                yield from (node for node in ast.walk(self.tree(module)) if isinstance(node, kind))

    def find(self, module, name):
        """The module that defines a name, and the class, the function or the assigned value. Imports are followed."""
        if (node := member(self.tree(module), name)) is not None:
            return module, node
        for node in ast.walk(self.tree(module)):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if (alias.asname or alias.name) == name and (origin := self._origin(module, node)) in self.texts:
                    return self.find(origin, alias.name)
        raise LookupError(f"{module} has no {name}")

    def value(self, module, name):
        """A constant, or the options of a `Literal`."""
        node = self.find(module, name)[1]
        return ast.literal_eval(node.slice if isinstance(node, ast.Subscript) else node)

    def lineage(self, module, name):
        """A class and those of its bases that vLLM defines, each with its module, the nearest first."""
        module, node = self.find(module, name)
        yield module, node
        for base in getattr(node, "bases", ()):
            try:
                yield from self.lineage(module, ast.unparse(base).partition("[")[0])
            except LookupError:
                continue

    def attribute(self, module, name, attribute):
        """A class's method or constant, which may be inherited."""
        for _, node in self.lineage(module, name):
            if (found := member(node, attribute)) is not None:
                return found
        raise LookupError(f"{name} has no {attribute}")

    def fields(self, module, name):
        """The annotated fields of a class by name, each with the module in which its annotation is to be read."""
        return {
            line.target.id: (home, line)
            for home, node in reversed(list(self.lineage(module, name)))
            for line in node.body
            if isinstance(line, ast.AnnAssign) and not line.target.id.startswith("_")
        }

    def _origin(self, module, node):
        parts = module.split(".") + ["__init__"] * (module in self._packages)
        return ".".join([*(parts[: -node.level] if node.level else []), *filter(None, [node.module])])


def member(parent, name):
    for node in parent.body:
        match node:
            case ast.ClassDef(name=own) | ast.FunctionDef(name=own) if own == name:
                return node
            case ast.Assign(targets=[ast.Name(id=own)]) | ast.AnnAssign(target=ast.Name(id=own)) if own == name:
                return node.value
    return None


def calls(parent, function):
    """The calls of a function, or of a method of that name."""
    for node in ast.walk(parent):
        if isinstance(node, ast.Call) and getattr(node.func, "attr", getattr(node.func, "id", None)) == function:
            yield node
