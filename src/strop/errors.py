"""The errors that strop raises on purpose."""


class StropError(Exception):
    """Base of every error that strop raises on purpose."""


class ModelError(StropError):
    """A model is damaged, inconsistent or unsupported."""


class InputError(StropError):
    """An input or an option does not suit the model."""
