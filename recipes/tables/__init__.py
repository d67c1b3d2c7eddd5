"""Regression and classification on users' own tables."""
