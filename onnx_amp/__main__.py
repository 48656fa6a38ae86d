from onnx_amp.cli.app import main

main()
