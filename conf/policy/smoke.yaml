# What `fp8gate gate --profile smoke` asks for. A file given to --policy changes these keys.
profile: smoke
largest_margin: 1.0
least_steps: 150
least_pairs: 3
allow_emulated: true
