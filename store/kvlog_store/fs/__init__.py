"""The file system: the one seam for file operations, and locks between processes."""
