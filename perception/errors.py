"""The error that commands show without a traceback."""

import errno

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(Exception):
    """A mistake that the user can fix. The message names the file or key, the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)
