"""Reading the files that people send: submissions, records of another system, and battles."""
