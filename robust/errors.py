"""Errors that the commands print as one line."""


class RobustVoiceError(Exception):
    """A failure whose message tells the user what to do."""


class InputError(RobustVoiceError, ValueError):
    """A file or option that cannot be used. The message names it and the cause."""


class GradientError(RobustVoiceError, RuntimeError):
    """A zero or non-finite gradient, which would otherwise pass for a robust purifier."""
