from autokernel_ci.cli import main

main()
