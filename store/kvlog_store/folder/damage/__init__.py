"""Finding damage in a log's folder, and repairing it. Nothing here needs the log to open."""
