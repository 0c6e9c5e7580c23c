"""The one exception that minigpt raises for invalid input."""


class MinigptError(ValueError):
    """Invalid input. The message is one line that names the cause and the remedy."""
