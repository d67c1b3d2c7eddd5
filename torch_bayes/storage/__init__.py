"""Stored files, their formats, and who may write them."""
