"""Modelyard. The names exported here are the public Python surface; every submodule is internal."""

from modelyard.client import Client
from modelyard.errors import ModelyardError

__version__ = "0.1.0"
__all__ = ["Client", "ModelyardError", "__version__"]
