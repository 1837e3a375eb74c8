"""From a survey to mpirun's command line. These functions only decide, and contact no host."""
