"""The programs that mpirun starts. Users keep the lines of --dry-run, which name them here."""
