"""Reads facts about the pinned release of vLLM from its source, without importing it. `make vllm-facts` writes them."""
