# What `fp8gate gate --profile commit` asks for. A file given to --policy changes these keys.
profile: commit
largest_margin: 0.5
least_steps: 500
least_pairs: 3
least_parameters: 20000000
allow_emulated: true
