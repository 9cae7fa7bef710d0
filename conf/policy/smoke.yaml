# What `fp8gate gate --profile smoke` asks for. A file given to --policy changes these keys.
profile: smoke
largest_margin: 1.0
least_steps: 150
least_pairs: 3
allow_emulated: true
least_progress: 20
least_held_out_tokens: 2048
least_held_out_examples: 32
least_fp8_share: 0.5
least_fp8_step_share: 0.85
least_probes: 3
