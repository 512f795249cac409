"""External judges, the judge that a name stands for, and its verdicts on a few pairs."""
