"""The reaper: tears submissions down, cleans up after failures, moves aliases and runs the periodic sweep."""
