"""Findings, statistics, detectors and log readers. Nothing here imports torch."""
