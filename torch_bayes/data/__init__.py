"""Users' data as batches: their targets, checks, fingerprints and streams."""
