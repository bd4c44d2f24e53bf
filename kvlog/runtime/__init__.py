"""OpenLog, forking and closing."""
