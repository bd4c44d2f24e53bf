"""A durable, partitioned message log."""
