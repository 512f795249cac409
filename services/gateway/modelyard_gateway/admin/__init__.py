"""What an operator sees and does: probes, workers, sweeps, credentials and metrics."""
