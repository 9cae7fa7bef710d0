"""`fp8gate init`: finding what a repository trains, and writing its first config file."""
