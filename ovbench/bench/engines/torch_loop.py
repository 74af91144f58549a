from ovbench.engines.torch.loop import main

main()
