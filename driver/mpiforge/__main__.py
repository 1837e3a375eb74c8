from mpiforge.cli import main

main()
