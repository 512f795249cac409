"""kubectl and helm, as one user in one namespace."""

import json
from dataclasses import dataclass
from pathlib import Path

from tests.support.cluster.daemons import run
from tests.support.cluster.tools import program


@dataclass(frozen=True)
class Kubectl:
    kubeconfig: Path

    def __call__(self, *arguments, **options):
        """The finished process. `check=False` allows a failure; `input=` is its standard input."""
        own = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.kubeconfig.parent / 'cache'}"]
        return run(program("kubectl"), *own, *arguments, **options)

    def get(self, *arguments):
        """One object when it is named, else a list of them."""
        found = json.loads(self("get", *arguments, "--output=json").stdout)
        return found.get("items", found)

    def apply(self, *manifests, dry_run=False, check=True):
        """Under strict validation."""
        how = ["--server-side", "--validate=strict", f"--dry-run={'server' if dry_run else 'none'}"]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        return self("apply", *how, "--filename=-", input=listed, check=check)

    def set_status(self, kind, name, status):
        """Merges into the status, as a kubelet or a controller would."""
        self("patch", kind, name, "--subresource=status", "--type=merge", f"--patch={json.dumps({'status': status})}")


@dataclass(frozen=True)
class Helm:
    kubeconfig: Path

    def __call__(self, *arguments, values=None, **options):
        """Like `Kubectl`; `values` is a dict that stands for a values file."""
        folder = str(self.kubeconfig.parent / "cache")
        own = {f"HELM_{kind}_HOME": folder for kind in ("CACHE", "CONFIG", "DATA")}
        own |= {"KUBECONFIG": str(self.kubeconfig), "KUBECACHEDIR": folder}
        if values is not None:
            arguments, options = (*arguments, "--values=-"), options | {"input": json.dumps(values)}
        return run(program("helm"), *arguments, environment=own, **options)
