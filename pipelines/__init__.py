"""Flows, the command line, tracking and the release gate: the only part that talks to Prefect and MLflow."""
