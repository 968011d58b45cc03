from crg_kernels.cli import main

main()
