"""Opening, forking and closing."""
