"""Where engines run, how they are started, and how much room they need."""
