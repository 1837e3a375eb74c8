/* Two ranks swap a buffer in host or GPU memory, then reduce their ranks. */
#include <dlfcn.h>
#include <mpi.h>
// This one needs mpi.h first.
#include <mpi-ext.h>
#include <stdio.h>
#include <string.h>

enum { COUNT = 1 << 18 };
static int sent[COUNT], received[COUNT];

static void require(int holds, const char* what) {
  if (!holds) {
    fprintf(stderr, "error: %s failed\n", what);
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
}

static void swap(const void* from, void* to, int peer) {
  MPI_Sendrecv(from, COUNT, MPI_INT, peer, 0, to, COUNT, MPI_INT, peer, 0, MPI_COMM_WORLD,
               MPI_STATUS_IGNORE);
}

/* The driver is loaded by hand, so that the test needs no CUDA toolkit. */
#define CUDA(name, parameters, arguments) \
  require(((int(*) parameters)dlsym(driver, name))arguments == 0, name)

static void* working_gpu_driver(void) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver && ((int (*)(unsigned))dlsym(driver, "cuInit"))(0) == 0 ? driver : NULL;
}

static void swap_on_gpu(void* driver, int peer) {
  require(MPIX_Query_cuda_support(), "CUDA support at run time");
  int device;
  void *context, *from, *to;
  CUDA("cuDeviceGet", (int*, int), (&device, 0));
  CUDA("cuDevicePrimaryCtxRetain", (void**, int), (&context, device));
  CUDA("cuCtxSetCurrent", (void*), (context));
  CUDA("cuMemAlloc_v2", (void**, size_t), (&from, sizeof sent));
  CUDA("cuMemAlloc_v2", (void**, size_t), (&to, sizeof received));
  CUDA("cuMemcpyHtoD_v2", (void*, void*, size_t), (from, sent, sizeof sent));
  CUDA("cuCtxSynchronize", (void), ());
  swap(from, to, peer);
  CUDA("cuMemcpyDtoH_v2", (void*, void*, size_t), (received, to, sizeof received));
}

int main(int argc, char** argv) {
  int threads, rank, size, sum;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &threads);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  require(threads == MPI_THREAD_MULTIPLE, "MPI_THREAD_MULTIPLE");
  require(size == 2 && argc == 2, "starting two ranks with one argument");

  const int peer = 1 - rank;
  for (int i = 0; i < COUNT; i++) {
    sent[i] = 2 * i + rank;
  }
  const int wants_gpu = strcmp(argv[1], "host") != 0;
  const int may_try = strcmp(argv[1], "gpu") == 0 || (wants_gpu && MPIX_Query_cuda_support());
  void* driver = may_try ? working_gpu_driver() : NULL;
  if (driver) {
    swap_on_gpu(driver, peer);
  } else {
    swap(sent, received, peer);
  }
  for (int i = 0; i < COUNT; i++) {
    require(received[i] == 2 * i + peer, "the exchange");
  }

  const int term = rank + 1;
  MPI_Allreduce(&term, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  require(sum == 3, "the all-reduce");
  if (wants_gpu && rank == 0) {
    puts(driver ? "mpiforge: tested on a GPU" : "skipped GPU buffers: MPI can use no GPU here");
  }
  return MPI_Finalize();
}
