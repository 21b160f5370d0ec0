// An NCCL program that knows nothing of Ringkeeper. It all-reduces without end, and stops taking
// part once it has removed the file stuck-RANK.

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <cuda.h>
#include <nccl.h>

#define MUST(call) \
  if ((call) != 0) fprintf(stderr, "failed: %s\n", #call), exit(1)

enum { COUNT = 256 };

// The port is new with each launch, so no rank reads the id of an earlier one.
static ncclUniqueId share_id(int rank) {
  ncclUniqueId id;
  const char *name = getenv("MASTER_PORT");
  FILE *file;
  if (rank == 0) {
    MUST(ncclGetUniqueId(&id));
    MUST(!(file = fopen("id", "w")) || fwrite(&id, sizeof id, 1, file) != 1 || fclose(file));
    MUST(rename("id", name));
  }
  while (!(file = fopen(name, "r"))) usleep(10000);
  MUST(fread(&id, sizeof id, 1, file) != 1 || fclose(file));
  return id;
}

int main(void) {
  int rank = atoi(getenv("RANK")), size = atoi(getenv("WORLD_SIZE")), gpus;
  CUdevice device;
  CUcontext context;
  CUstream stream;
  CUdeviceptr buffer;
  ncclComm_t comm;
  float values[COUNT];
  char stuck[32];
  snprintf(stuck, sizeof stuck, "stuck-%d", rank);

  MUST(cuInit(0) || cuDeviceGetCount(&gpus) || cuDeviceGet(&device, rank % gpus));
  MUST(cuDevicePrimaryCtxRetain(&context, device) || cuCtxSetCurrent(context));
  MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) || cuMemAlloc(&buffer, sizeof values));
  MUST(ncclCommInitRank(&comm, size, share_id(rank), rank));

  for (int step = 1;; step++) {
    if (unlink(stuck) == 0)
      for (;;) pause();
    for (int i = 0; i < COUNT; i++) values[i] = i;
    MUST(cuMemcpyHtoDAsync(buffer, values, sizeof values, stream));
    MUST(ncclAllReduce((void *)buffer, (void *)buffer, COUNT, ncclFloat32, ncclSum, comm, stream));
    MUST(cuMemcpyDtoHAsync(values, buffer, sizeof values, stream) || cuStreamSynchronize(stream));
    for (int i = 0; i < COUNT; i++) MUST(values[i] != i * size);
    if (step == 3) printf("rank %d is summing\n", rank), fflush(stdout);
    usleep(20000);
  }
}
