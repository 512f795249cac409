"""Importing this does the slow parts of a first load that need no model. It is for an engine that waits for one."""

# Most of what Llama's module imports, every other architecture needs too.
import transformers.models.llama.modeling_llama
import transformers.tokenization_utils_tokenizers  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

# The first call compiles a thousand patterns.
get_checkpoint_conversion_mapping("llama")
