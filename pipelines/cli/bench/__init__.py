"""One module for each benchmark of `fp8gate bench`, and what they share."""
