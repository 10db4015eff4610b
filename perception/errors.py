"""The error that commands show without a traceback."""


class UserError(Exception):
    """A mistake that the user can fix. The message names the file or key, the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
