"""Knowing which code of the user's runs, and when it has changed."""
