# Copy to .github/workflows/models.yml. Change the models, the GPU runner's labels, and YOUR-ORG, which
# stands for wherever onnx_amp is hosted.
name: Models

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  # Catches most failures on a cheap runner, and leaves the conversion in the cache for the GPU job.
  convert:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        model: [rn50, t5]
    steps:
      - uses: actions/checkout@v5
      - uses: YOUR-ORG/onnx_amp@main
        with:
          model: ${{ matrix.model }}
          pipeline: convert
          extras: export,rtx

  deploy:
    needs: convert
    if: github.event_name == 'push' # a fork's pull request must not run on your own machine
    runs-on: [self-hosted, linux] # one with an NVIDIA GPU
    strategy:
      fail-fast: false
      matrix:
        model: [rn50, t5]
    steps:
      - uses: actions/checkout@v5
      - id: gate
        uses: YOUR-ORG/onnx_amp@main
        with:
          model: ${{ matrix.model }}
          pipeline: deploy
          show-samples: false # true puts pictures and words of the samples in the uploaded reports
          # Commit a release's report.json as baselines/MODEL.json to hold later ones to it.
          compare: ${{ hashFiles(format('baselines/{0}.json', matrix.model)) && format('baselines/{0}.json', matrix.model) }}
      - uses: actions/upload-artifact@v5
        with:
          name: triton-${{ matrix.model }}
          path: ${{ steps.gate.outputs.out }}/triton
          if-no-files-found: error
