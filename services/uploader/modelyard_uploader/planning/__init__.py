"""From what inspection found to what will be stored. Pure."""
