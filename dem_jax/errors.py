"""Errors that name a cause which the user can fix. The CLI prints them as one line."""


class DemJaxError(Exception):
    """Base class of the errors that this package raises."""


class InputError(DemJaxError, ValueError):
    """A raster, vector file, directory or option cannot be used."""


class OutputError(DemJaxError):
    """The result cannot, or must not, be written."""


class ConfigError(DemJaxError, ValueError):
    """A config is malformed."""


class ModelError(DemJaxError):
    """A model file or checkpoint is missing, damaged, too new, or made for another task."""


class TrainingError(DemJaxError):
    """A run cannot start or continue."""


class Interrupted(DemJaxError):
    """A signal stopped a run, after its checkpoint was saved."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message)
        self.signal = signal
