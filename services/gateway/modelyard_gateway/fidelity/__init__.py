"""Starting, reading and cancelling a measurement of fidelity."""
