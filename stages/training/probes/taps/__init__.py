"""One tap for each kind of module: it checks the calls of that module in a probed step."""
