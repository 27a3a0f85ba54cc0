"""The exception base class of the training package."""


class TrainingError(Exception):
    """A dataset, recipe, pack or run directory is invalid. The message tells the user what to fix."""
