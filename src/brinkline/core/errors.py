"""The error that users see."""


class InputError(ValueError):
    """The model, the data or an argument cannot be used. The message names the cause."""
