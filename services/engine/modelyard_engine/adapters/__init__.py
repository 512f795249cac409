"""LoRA adapters that are loaded at run time, and applied to some rows of a batch."""
