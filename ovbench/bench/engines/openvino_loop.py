from ovbench.engines.openvino.loop import main

main()
