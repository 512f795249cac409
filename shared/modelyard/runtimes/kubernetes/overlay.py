"""Merges the operator's changes into a pod template."""

from typing import Any


def overlay(base: Any, changes: Any) -> Any:
    """Maps merge, and null removes a key. Lists of named things merge by name; other lists are added to."""
    if isinstance(changes, dict):
        base = base if isinstance(base, dict) else {}
        merged = base | {key: overlay(base.get(key), value) for key, value in changes.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if not (isinstance(base, list) and isinstance(changes, list) and all(isinstance(one, dict) for one in changes)):
        # A list of words, such as a command, is replaced whole.
        return changes
    result = list(base)
    for change in changes:
        identity = "mountPath" if "mountPath" in change else "name"
        same = [n for n, old in enumerate(result) if identity in change and old.get(identity) == change[identity]]
        if same:
            result[same[0]] = overlay(result[same[0]], change)
        else:
            result.append(overlay({}, change))
    return result
