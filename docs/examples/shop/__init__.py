"""A shop that takes orders over HTTP and bills each exactly once. See docs/service.md."""
