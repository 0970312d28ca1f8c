"""The one exception that the command line shows without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and, where there is one, the fix."""
