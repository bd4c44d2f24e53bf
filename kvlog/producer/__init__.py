"""From `add` to the store: batches, their futures, routing and the writing itself."""
