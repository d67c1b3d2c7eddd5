"""Looks at the data before a run, for harmful rows and a wrong ``num_data``."""
