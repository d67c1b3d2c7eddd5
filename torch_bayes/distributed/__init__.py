"""The processes that share a chain, and their shards of its weights."""
