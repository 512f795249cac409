"""uploaded -> deployed. Only the deployer creates or restarts engines."""
