name: onnx_amp
description: Convert a model to FP16 or BF16, build its TensorRT engine, and block the job if it drifts.

inputs:
  model:
    description: A recipe's name, a recipe file, or an ONNX model.
    required: true
  pipeline:
    description: convert, deploy, or a pipeline file.
    default: deploy
  data:
    description: Sample inputs, in place of the recipe's.
    default: ""
  compare:
    description: An earlier report.json that this run must not be worse than.
    default: ""
  allow-emulated:
    description: Set to true to package on the emulator's word where there is no GPU.
    default: "false"
  show-samples:
    description: Set to true to let the uploaded reports and the cache hold pictures and words of the samples.
    default: "false"
  args:
    description: More flags for `onnx_amp run`, split at white space and never read by a shell.
    default: ""
  extras:
    description: The extras to install. Use export,rtx on a runner with no GPU.
    default: export,tensorrt
  python-version:
    description: The Python to run on.
    default: "3.12"

outputs:
  verdict:
    description: passed, failed, blocked or unchecked.
    value: ${{ steps.run.outputs.verdict }}
  out:
    description: The folder that holds the reports, the models and the package.
    value: build/${{ steps.name.outputs.model }}

runs:
  using: composite
  steps:
    - id: name
      name: Name the folder, the cache and the artifact
      shell: bash
      env:
        MODEL: ${{ inputs.model }}
        PIPELINE: ${{ inputs.pipeline }}
      run: |
        plain() { local name=${1%.toml}; name=${name%.onnx}; echo "${name//[^A-Za-z0-9_-]/-}"; }
        echo "model=$(plain "$MODEL")" >> "$GITHUB_OUTPUT"
        echo "pipeline=$(plain "$PIPELINE")" >> "$GITHUB_OUTPUT"

    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}

    - id: install
      name: Install onnx_amp
      shell: bash
      env:
        EXTRAS: ${{ inputs.extras }}
      run: |
        python -m venv "$RUNNER_TEMP/onnx_amp"
        bin=$RUNNER_TEMP/onnx_amp/bin
        [[ $RUNNER_OS != Windows ]] || bin=$RUNNER_TEMP/onnx_amp/Scripts
        echo "bin=$bin" >> "$GITHUB_OUTPUT"
        "$bin/python" -m pip install --quiet "${GITHUB_ACTION_PATH}${EXTRAS:+[$EXTRAS]}"

    # Entries are keyed by content, so any earlier cache of this model is safe to start from.
    # They hold reports too, so those with samples in them are kept apart.
    - uses: actions/cache@v5
      with:
        path: .onnx_amp-cache
        key: onnx_amp/samples-${{ inputs.show-samples }}/${{ steps.name.outputs.model }}/${{ github.sha }}/${{ steps.name.outputs.pipeline }}
        restore-keys: |
          onnx_amp/samples-${{ inputs.show-samples }}/${{ steps.name.outputs.model }}/${{ github.sha }}/
          onnx_amp/samples-${{ inputs.show-samples }}/${{ steps.name.outputs.model }}/

    - id: run
      name: Run the pipeline
      shell: bash
      env:
        MODEL: ${{ inputs.model }}
        PIPELINE: ${{ inputs.pipeline }}
        DATA: ${{ inputs.data }}
        COMPARE: ${{ inputs.compare }}
        ALLOW_EMULATED: ${{ inputs.allow-emulated }}
        SHOW_SAMPLES: ${{ inputs.show-samples }}
        ARGS: ${{ inputs.args }}
        OUT: build/${{ steps.name.outputs.model }}
        BIN: ${{ steps.install.outputs.bin }}
        ONNX_AMP_CACHE: .onnx_amp-cache
        ONNX_AMP_CACHE_GB: "2"
      run: |
        read -r -d '' -a flags <<< "$ARGS" || true
        [[ -z $DATA ]] || flags+=(--data "$DATA")
        [[ -z $COMPARE ]] || flags+=(--compare "$COMPARE")
        [[ $ALLOW_EMULATED != true ]] || flags+=(--allow-emulated)
        [[ $SHOW_SAMPLES == true ]] || flags+=(--hide-samples)
        status=0
        "$BIN/onnx_amp" run --pipeline "$PIPELINE" --out "$OUT" --html "$OUT/report.html" \
          "${flags[@]}" -- "$MODEL" || status=$?
        verdict=$("$BIN/python" -c 'import json, sys; print(json.load(sys.stdin.buffer)["verdict"], end="")' \
          < "$OUT/report.json") || verdict=blocked
        # A run that could not start leaves an earlier report, and a crash may come after the report was written.
        [[ $status == 0 || $status:$verdict == 1:failed ]] || verdict=blocked
        echo "verdict=$verdict" >> "$GITHUB_OUTPUT"
        exit "$status"

    - if: ${{ !cancelled() }}
      uses: actions/upload-artifact@v5
      with:
        name: report-${{ steps.name.outputs.model }}-${{ steps.name.outputs.pipeline }}
        path: build/${{ steps.name.outputs.model }}/report.*
        if-no-files-found: ignore
        overwrite: true
