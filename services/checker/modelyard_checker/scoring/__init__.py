"""The score stage: the family-friendly score, the perplexity, and the operator's limits on both."""
