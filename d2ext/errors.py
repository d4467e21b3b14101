"""The exceptions that the command line shows as one line, without a traceback."""


class InputError(ValueError):
    """The user can fix this. The message names the file or value, the cause and the remedy."""


class TrainingError(RuntimeError):
    """A run cannot go on. The message gives the likely cause, and what was kept."""
