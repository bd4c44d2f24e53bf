"""Reading for kvlog: markers, subscriptions, retries and groups. Not a public API."""
