"""Stage 2: does FP8 reach BF16's loss?"""
