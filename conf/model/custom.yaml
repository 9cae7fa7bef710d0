# Your own, which the config file names with `_target_`.
kind: custom
