"""Where a job runs: in local processes or on a Ray cluster."""
