# What `fp8gate gate --profile release` asks for. A file given to --policy changes these keys.
profile: release
largest_margin: 0.25
least_steps: 500
least_pairs: 8
least_long_steps: 1700
least_parameters: 100000000
least_progress: 20
least_held_out_tokens: 32768
least_held_out_examples: 256
least_fp8_share: 0.5
least_fp8_step_share: 0.85
least_probes: 3
