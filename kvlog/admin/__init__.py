"""Work on whole logs: verify, repair and copy."""
