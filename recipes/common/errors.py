"""The error that the command line shows without a traceback."""


class UsageError(Exception):
    """A mistake that the user can fix. The message names the cause and the fix."""
