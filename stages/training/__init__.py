"""What the stages share: training one arm."""
