"""What a kubelet would give the container of a rendered workload: its variables and its files."""

import base64
import re


class RenderedPod:
    def __init__(self, workload, objects, secrets=None, name="pod"):
        """`secrets` are the operator's own, as {name: {key: text}}. A missing one raises KeyError."""
        self.name = name
        self.spec = workload["spec"]["template"]["spec"]
        [self.container] = self.spec["containers"]
        self._maps = {found["metadata"]["name"]: found["data"] for found in objects if found["kind"] == "ConfigMap"}
        self._secrets = dict(secrets or {})
        for found in objects:
            if found["kind"] == "Secret":
                data = {key: base64.b64decode(value).decode() for key, value in found["data"].items()}
                self._secrets[found["metadata"]["name"]] = data

    @property
    def variables(self):
        known = {}
        for source in self.container.get("envFrom", []):
            known |= self._maps[source["configMapRef"]["name"]]
        for variable in self.container.get("env") or []:
            match variable:
                case {"value": text}:
                    value = re.sub(r"\$\((\w+)\)", lambda found: known.get(found[1], found[0]), text)
                case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key, "optional": True}}} if (
                    key not in self._secrets[secret]
                ):
                    continue
                case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                    value = self._secrets[secret][key]
                case _:
                    assert variable["valueFrom"] == {"fieldRef": {"fieldPath": "metadata.name"}}
                    value = self.name
            known[variable["name"]] = value
        return known

    @property
    def mounts(self):
        """{folder: {file: text}}"""
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        return {mount["mountPath"]: self._files(volumes.get(mount["name"])) for mount in self.container["volumeMounts"]}

    def _files(self, volume):
        match volume:
            case {"configMap": {"name": name}}:
                return self._maps[name]
            case {"secret": {"secretName": name}}:
                return self._secrets[name]
            case {"projected": {"sources": sources}}:
                secrets = [source["secret"] for source in sources]
                return {item["path"]: self._secrets[s["name"]][item["key"]] for s in secrets for item in s["items"]}
        return {}
