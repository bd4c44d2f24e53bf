"""The back end behind `memory://`, for tests."""
