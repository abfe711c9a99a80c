"""Errors that cross the line between the launcher and the processes it starts."""


class LaunchError(Exception):
    """A start-up problem that the operator can fix. It is shown as one message, without a traceback."""
