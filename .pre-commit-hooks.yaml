- id: gptqkit
  name: gptqkit validate
  description: Validate the checkpoint when its weights or configs change. Name other folders in `args`.
  entry: gptqkit validate
  args: ["."]
  language: python
  files: (\.safetensors|\.bin|\.json|\.yaml|gptqkit\.toml)$
  pass_filenames: false
  require_serial: true
