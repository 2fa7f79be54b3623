"""The `tasuki` command."""

import os
import signal
import sys

from tasuki.errors import StartupError
from tasuki.logs import configure_logs

# Libraries read these when they are imported, here and in the processes that we start.
ENVIRONMENT = {
    "GRPC_VERBOSITY": "NONE",  # its errors reach us as exceptions, and its own logs are not JSON
    "TOKENIZERS_PARALLELISM": "false",
    "OPENBLAS_NUM_THREADS": "1",  # numpy would start a spinning thread for each core
}


def main() -> None:
    os.environ.update(ENVIRONMENT | dict(os.environ))
    from tasuki.cli.commands import app

    configure_logs()
    # Python would wait for a download's threads. Each service sets its own handler once it runs.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        app()
    except StartupError as error:
        sys.exit(f"tasuki: {error}")
