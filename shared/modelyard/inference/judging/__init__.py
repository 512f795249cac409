"""The judges of replies: scorers, deployed chat models and external services."""
