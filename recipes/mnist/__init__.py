"""Recipes on MNIST."""
