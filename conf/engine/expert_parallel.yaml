# The same loop on ranks that each hold a share of the experts of model=moe. See docs/guides/moe.md.
kind: expert_parallel
ranks: 2
launcher: []
address: 127.0.0.1
collectives: null
timeout: 900.0
