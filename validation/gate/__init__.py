"""From recorded evidence to a release decision."""
