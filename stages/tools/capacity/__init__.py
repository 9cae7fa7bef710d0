"""Projecting a training run from benchmarks: its step time, memory and cost. Nothing here imports torch."""
