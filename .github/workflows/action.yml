name: Action
on: [push, pull_request]
permissions:
  contents: read

jobs:
  validate-a-sample:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - name: Make a small checkpoint
        run: |
          python3 -m venv "$RUNNER_TEMP/gptqkit"
          "$RUNNER_TEMP/gptqkit/bin/pip" install --quiet --index-url https://download.pytorch.org/whl/cpu torch
          "$RUNNER_TEMP/gptqkit/bin/pip" install --quiet .
          "$RUNNER_TEMP/gptqkit/bin/python" -c "
          from pathlib import Path
          from gptqkit.converter.sample import SMALL_LLAMA, write_sample
          write_sample(Path('sample'), SMALL_LLAMA)"
      - uses: ./
        with:
          checkpoints: sample
          for: vllm lmdeploy
          tp: 1 2
          baseline: sample
          no-dry-load: true
          sarif: gptqkit.sarif
