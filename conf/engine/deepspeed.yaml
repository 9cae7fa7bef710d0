# The same loop on data-parallel ranks under ZeRO. See docs/guides/devices.md.
kind: deepspeed
ranks: 1
zero: null
config: null
launcher: []
address: 127.0.0.1
collectives: null
timeout: 900.0
