"""Submissions, events and the state that they fold into. Nothing here does I/O."""
