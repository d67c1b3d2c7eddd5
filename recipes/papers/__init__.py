"""One script for each published experiment."""
