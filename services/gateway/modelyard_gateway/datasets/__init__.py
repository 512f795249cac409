"""A team's conversations: reading them, keeping them, and removing them with all that was made from them."""
