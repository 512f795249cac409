"""profiled -> scored: the family-friendly score, the perplexity, and the limits on both."""
