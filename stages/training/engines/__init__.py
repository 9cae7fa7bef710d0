"""What trains an arm: one process, DeepSpeed, or the command of the user."""
