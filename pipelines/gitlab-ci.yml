# Copy into .gitlab-ci.yml, or include it. Change the models and the GPU runner's tag, and set the CI/CD
# variable ONNX_AMP_SOURCE to what pip should install, such as git+https://HOST/PATH/onnx_amp.git@TAG.
.onnx_amp:
  image: python:3.12
  parallel:
    matrix:
      - MODEL: [rn50, t5]
  variables:
    ONNX_AMP_CACHE: .onnx_amp-cache
    ONNX_AMP_CACHE_GB: "2"
    SHOW_SAMPLES: "false" # true lets the artifacts and the cache hold pictures and words of the samples
  cache:
    key: onnx_amp-$MODEL-samples-$SHOW_SAMPLES
    paths: [.onnx_amp-cache]
    when: always
  before_script:
    - pip install --quiet "onnx_amp[$EXTRAS] @ ${ONNX_AMP_SOURCE:?set it to where onnx_amp is hosted}"
  script:
    - set -- --pipeline "$PIPELINE" --out out --html out/report.html --junit out/report.xml
    # Commit a release's report.json as baselines/MODEL.json to hold later ones to it.
    - if [ -f "baselines/$MODEL.json" ]; then set -- "$@" --compare "baselines/$MODEL.json"; fi
    - if [ "$SHOW_SAMPLES" != true ]; then set -- "$@" --hide-samples; fi
    - onnx_amp run "$MODEL" "$@"
  artifacts:
    when: always
    paths: [out/report.*, out/triton]
    reports:
      junit: out/report.xml

# Catches most failures on a cheap runner, and leaves the conversion in the cache for the GPU job.
convert-models:
  extends: .onnx_amp
  stage: test
  variables:
    PIPELINE: convert
    EXTRAS: export,rtx

deploy-models:
  extends: .onnx_amp
  stage: deploy
  tags: [gpu]
  rules:
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  variables:
    PIPELINE: deploy
    EXTRAS: export,tensorrt
