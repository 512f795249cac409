"""Battles, the standings that follow from them, and the choice of the next pair."""
