"""Stage 4: is FP8 faster than BF16?"""
