"""`python -m fp8gate`, for a checkout that is on the path but not installed."""

import sys

from fp8gate.pipelines.cli import main

if __name__ == "__main__":
    sys.exit(main())
