"""`check-attention`: an attention function alone, on inputs made to show its faults."""
