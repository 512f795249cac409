"""Plans what will be stored, from the results of inspection. Pure."""
