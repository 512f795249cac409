"""The deployer: starts an engine for each uploaded model. No other service creates or restarts engines."""
