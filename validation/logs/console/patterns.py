"""The pieces of text that several trainers' lines share. All of them match lines in lower case."""

import re

NUMBER = r"[-+]?(?:(?:\d+(?:[.,]\d+|\.)?|\.\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)"
VALUE = rf"""["']?(?: *[:=] *| +)["']?(?:tensor\(\[?)?({NUMBER})(?![\w%]|[.,]\d|-[a-z]|\.ckpt)"""
"""What follows a name. Its group is the number, which is no part of a checkpoint's file name."""
BAR = re.compile(r"%\|[^|]*\| *(\d{1,18})/(\d{1,18}) \[")
"""A progress bar of tqdm, with its count and its total."""
BROKEN_GRADIENT = re.compile(r"""grad(?:ient)?[_ /]?norm["']?[ :=]+["']?(?:tensor\()?[-+]?(?:nan|inf)""")
