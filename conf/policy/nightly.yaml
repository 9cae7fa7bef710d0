# What `fp8gate gate --profile nightly` asks for. A file given to --policy changes these keys.
profile: nightly
largest_margin: 0.5
least_steps: 500
least_pairs: 3
least_long_steps: 10000
least_parameters: 20000000
allow_emulated: true
least_progress: 20
least_held_out_tokens: 32768
least_held_out_examples: 256
least_fp8_share: 0.5
least_fp8_step_share: 0.85
least_probes: 3
