"""Problems that the user can fix, shown without a traceback."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(Exception):
    pass


@contextmanager
def errors_as_messages() -> Iterator[None]:
    try:
        yield
    except (UsageError, OSError) as error:
        # A loader's worker puts its traceback ahead of the message.
        sys.exit(f"error: {str(error).rpartition('UsageError: ')[2].strip()}")
    except KeyboardInterrupt:
        sys.exit("interrupted; run the same command to resume")
