"""The checker: stress-tests, profiles and scores a deployed model."""
