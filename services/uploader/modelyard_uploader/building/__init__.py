"""Streaming weights from their source, through quantization, into the store."""
