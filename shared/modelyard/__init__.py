"""Modelyard. The names exported here are the public Python surface; every submodule is internal."""

from modelyard.errors import ModelyardError

__version__ = "0.1.0"
__all__ = ["ModelyardError", "__version__"]
