"""The one exception that the command line shows without a traceback."""

from qlora_kit.console import printable


class UserError(Exception):
    """Something the user can put right. The message names the cause and, where there is one, the fix."""

    def __init__(self, message: str):
        super().__init__(printable(message))  # it may quote a file
