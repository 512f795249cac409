"""Small parts that know nothing of models: file locks, ports, cancellation, metrics and the retry policy."""
