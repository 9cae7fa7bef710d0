"""From numbers to findings. These need only NumPy and SciPy."""
