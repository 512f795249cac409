"""Prepared models: their files in S3, who uses them, and their copies on this machine."""
