from ovbench.cli.main import main

main()
