"""The engines, their users, and what they have cost."""
