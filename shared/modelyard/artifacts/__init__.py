"""Artifacts (prepared models): their files in S3, and their cached copies on this machine."""
