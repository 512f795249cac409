"""Idle engines go to sleep, and wake when they are needed."""
