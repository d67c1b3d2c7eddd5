"""Regression on users' own tables."""
