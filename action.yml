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
  expert-parallel:
    description: Each rank holds whole experts, and not a slice of every one.
    default: "false"
  engine-python:
    description: A Python that has vLLM. That vLLM is then asked to load the headers.
    default: ""
  no-dry-load:
    description: Never run vLLM, and judge by the tables alone.
    default: "false"
  baseline:
    description: The last release, as a folder or HUB_ID@REVISION. What changed since then is reported.
    default: ""
  adapter:
    description: The folder of a LoRA adapter that must fit the checkpoints.
    default: ""
  revision:
    description: The branch, tag or commit of the checkpoints that are on the Hub.
    default: ""
  settings:
    description: A gptqkit.toml or pyproject.toml. Without it, the nearest one applies.
    default: ""
  zero-rule:
    description: How to read all-ones v1 zero points, which is "carry", "wrap" or "plain".
    default: ""
  zero-format:
    description: Read zero points as "v1" or "v2", whatever the label.
    default: ""
  select:
    description: Report only these rules.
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
    - name: Name the cached environment
      id: environment
      shell: bash
      # hashFiles sees only the workspace. An environment works only with the Python that made it, and in the same place.
      run: |
        python=$(python3 -c 'import sys; print(sys.version, sys.base_prefix)')
        digest=$(echo "$python $RUNNER_TEMP" | cat - "$GITHUB_ACTION_PATH/setup.cfg" | git hash-object --stdin)
        echo "key=gptqkit-cpu-$RUNNER_OS-$RUNNER_ARCH-$digest" >> "$GITHUB_OUTPUT"
    - name: Restore the environment
      id: restore
      uses: actions/cache/restore@v4
      with:
        path: ${{ runner.temp }}/gptqkit-action
        key: ${{ steps.environment.outputs.key }}
    - name: Install torch for the CPU
      if: steps.restore.outputs.cache-hit != 'true'
      shell: bash
      # PyPI's build brings gigabytes of CUDA libraries, which gptqkit never loads here.
      run: |
        python3 -m venv "$RUNNER_TEMP/gptqkit-action"
        "$RUNNER_TEMP/gptqkit-action/bin/pip" install --quiet --index-url https://download.pytorch.org/whl/cpu torch
    - name: Install gptqkit
      shell: bash
      # pip installs a local project anew each time, so the cache never supplies gptqkit's own code.
      run: '"$RUNNER_TEMP/gptqkit-action/bin/pip" install --quiet "$GITHUB_ACTION_PATH"'
    - name: Save the environment
      # actions/cache itself saves only after a job that passes, and a failed checkpoint fails the job.
      if: steps.restore.outputs.cache-hit != 'true'
      uses: actions/cache/save@v4
      with:
        path: ${{ runner.temp }}/gptqkit-action
        key: ${{ steps.environment.outputs.key }}
    - name: Validate
      shell: bash
      # Inputs reach the script through the environment, so that none is ever run as shell code.
      env:
        INPUT_CHECKPOINTS: ${{ inputs.checkpoints }}
        INPUT_FOR: ${{ inputs.for }}
        INPUT_GPU: ${{ inputs.gpu }}
        INPUT_TP: ${{ inputs.tp }}
        INPUT_EXPERT_PARALLEL: ${{ inputs.expert-parallel }}
        INPUT_ENGINE_PYTHON: ${{ inputs.engine-python }}
        INPUT_NO_DRY_LOAD: ${{ inputs.no-dry-load }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_ADAPTER: ${{ inputs.adapter }}
        INPUT_REVISION: ${{ inputs.revision }}
        INPUT_SETTINGS: ${{ inputs.settings }}
        INPUT_ZERO_RULE: ${{ inputs.zero-rule }}
        INPUT_ZERO_FORMAT: ${{ inputs.zero-format }}
        INPUT_SELECT: ${{ inputs.select }}
        INPUT_IGNORE: ${{ inputs.ignore }}
        INPUT_STRICT: ${{ inputs.strict }}
        INPUT_HEADERS_ONLY: ${{ inputs.headers-only }}
        INPUT_SARIF: ${{ inputs.sarif }}
      run: '"$RUNNER_TEMP/gptqkit-action/bin/python" "$GITHUB_ACTION_PATH/scripts/github_action.py"'
