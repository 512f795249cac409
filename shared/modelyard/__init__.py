"""Modelyard. The names exported here and the types in `results` are the public Python surface; the rest is internal."""

from modelyard.client import Client
from modelyard.errors import ModelyardError
from modelyard.version import __version__

__all__ = ["Client", "ModelyardError", "__version__"]
