"""The one loop that runs every stage, and the process that hosts it."""
