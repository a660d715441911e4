"""The library's exceptions and its warning."""


class DeviceSafeError(Exception):
    """Base of every error that devicesafe raises."""


class InputError(DeviceSafeError, ValueError):
    """An option, a rule file or a batch that devicesafe cannot use."""


class MissingPackageError(DeviceSafeError, ImportError):
    """An optional package is needed and is not installed."""


class DeviceSafeWarning(UserWarning):
    """A problem with devicesafe's own set-up that does not stop the run."""
