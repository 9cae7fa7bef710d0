# What `fp8gate gate --profile release` asks for. A file given to --policy changes these keys.
profile: release
largest_margin: 0.25
least_steps: 500
least_pairs: 8
least_long_steps: 1700
least_parameters: 100000000
