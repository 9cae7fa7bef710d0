"""Reading, converting and writing checkpoints, for the serving stage and `port`."""
