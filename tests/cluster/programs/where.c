/* Prints each rank's number and host, and the sum of all the numbers. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char** argv) {
  char host[MPI_MAX_PROCESSOR_NAME];
  int rank, sum, length;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Get_processor_name(host, &length);
  MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  printf("@ %d %s %d\n", rank, host, sum);
  return MPI_Finalize();
}
