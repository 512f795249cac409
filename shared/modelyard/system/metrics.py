"""What every process counts for Prometheus. docs/reference/metrics.md is the reference."""

from prometheus_client import Counter, Gauge, Histogram

_SECONDS = (0.1, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1200, 3600)

READY = Gauge("modelyard_ready", "1 while the process takes work.", ["service"])
STAGE_SECONDS = Histogram(
    "modelyard_stage_seconds", "Time that an attempt at a stage ran.", ["stage", "outcome"], buckets=_SECONDS
)
FAILURES = Counter("modelyard_failures", "Submissions that failed.", ["stage", "code"])
RETRIES = Counter("modelyard_retries", "Attempts that are made again, and why.", ["stage", "code"])
BYTES = Counter("modelyard_bytes", "Of models: read from their source, stored, or fetched for an engine.", ["step"])
