"""How much memory an engine needs, and the ledger of what is reserved."""
