"""Reading and listing submissions."""
