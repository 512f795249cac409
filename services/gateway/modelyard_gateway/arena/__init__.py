"""Battles, votes, the leaderboard and retirement."""
