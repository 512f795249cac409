"""What every route shares: errors, request bodies and rate limits."""
