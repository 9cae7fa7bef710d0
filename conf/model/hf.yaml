# A Hugging Face causal language model, by name or folder.
kind: hf
name: null
pretrained: false
trust_remote_code: false
config: {}
