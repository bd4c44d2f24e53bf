"""Storage for kvlog: the Store protocol, frames and the back ends. Not a public API."""
