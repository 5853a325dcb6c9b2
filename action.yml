name: gptqkit
description: Validate GPTQ checkpoints, and check that your engines will read them correctly.
branding:
  icon: check-circle
  color: green

inputs:
  checkpoints:
    description: Folders or Hub ids, one on each line.
    required: true
  for:
    description: Engines, such as "vllm@0.35 lmdeploy". Without it, the targets in gptqkit.toml apply.
    default: ""
  gpu:
    description: GPUs, such as "a100 mi300x".
    default: ""
  tp:
    description: Tensor-parallel sizes, such as "1 2".
    default: ""
  ignore:
    description: Rules to pass over.
    default: ""
  strict:
    description: Fail on warnings too.
    default: "false"
  headers-only:
    description: Read no tensor values, and download no weights.
    default: "false"
  sarif:
    description: Also write a SARIF report to this file.
    default: ""

runs:
  using: composite
  steps:
    - name: Install gptqkit
      shell: bash
      run: |
        python3 -m venv "$RUNNER_TEMP/gptqkit"
        "$RUNNER_TEMP/gptqkit/bin/pip" install --quiet "$GITHUB_ACTION_PATH"
    - name: Validate
      shell: bash
      # Inputs reach the script through the environment, so that none is ever run as shell code.
      env:
        INPUT_CHECKPOINTS: ${{ inputs.checkpoints }}
        INPUT_FOR: ${{ inputs.for }}
        INPUT_GPU: ${{ inputs.gpu }}
        INPUT_TP: ${{ inputs.tp }}
        INPUT_IGNORE: ${{ inputs.ignore }}
        INPUT_STRICT: ${{ inputs.strict }}
        INPUT_HEADERS_ONLY: ${{ inputs.headers-only }}
        INPUT_SARIF: ${{ inputs.sarif }}
      run: '"$RUNNER_TEMP/gptqkit/bin/python" "$GITHUB_ACTION_PATH/scripts/github_action.py"'
