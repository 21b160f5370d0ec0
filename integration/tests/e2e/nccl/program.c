// An NCCL program that knows nothing of Ringkeeper. It repeats one step without end, which STORY
// chooses, and checks each result. A rank's host stops once it has removed the file stuck-RANK, or
// some seconds after busy-then-stuck-RANK. Its GPU stops once it has removed gpu-stuck-RANK.
//
// STORY        a step
// (unset)      an all-reduce
// replay       the replay of a graph that has captured the all-reduce
// mixed        the same, but the second step is an eager all-reduce
// all-to-all   an all-reduce, after one all-to-all at the start
// broadcast    a broadcast from rank 1
// chain        each rank receives from the one before and sends to the next, in a circle
// pipeline     ranks 0 and 1 send to ranks 2 and 3, and then each of these stages all-reduces

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include <cuda.h>
#include <nccl.h>

#define MUST(call) \
  if ((call) != 0) fprintf(stderr, "failed: %s\n", #call), exit(1)

enum { COUNT = 256 };

static int rank, size;
static CUstream stream;
static float *buffer;
static ncclComm_t world, stage;
static CUgraphExec replay;

static int is_story(const char *name) {
  return getenv("STORY") && strcmp(getenv("STORY"), name) == 0;
}

// Makes a communicator of `count` ranks from `first` on. The port is new with each launch, so no
// rank reads the id of an earlier one.
static ncclComm_t join(int first, int count) {
  ncclUniqueId id;
  ncclComm_t comm;
  FILE *file;
  char name[64], draft[32];
  snprintf(name, sizeof name, "id-%s-%d-%d", getenv("MASTER_PORT"), first, count);
  snprintf(draft, sizeof draft, "draft-%d", rank);
  if (rank == first) {
    MUST(ncclGetUniqueId(&id));
    MUST(!(file = fopen(draft, "w")) || fwrite(&id, sizeof id, 1, file) != 1 || fclose(file));
    MUST(rename(draft, name));
  }
  while (!(file = fopen(name, "r"))) usleep(10000);
  MUST(fread(&id, sizeof id, 1, file) != 1 || fclose(file));
  MUST(ncclCommInitRank(&comm, count, id, rank - first));
  return comm;
}

static void all_reduce(ncclComm_t comm) {
  MUST(ncclAllReduce(buffer, buffer, COUNT, ncclFloat32, ncclSum, comm, stream));
}

static void send_to(int peer) { MUST(ncclSend(buffer, COUNT, ncclFloat32, peer, world, stream)); }

static void receive_from(int peer) {
  MUST(ncclRecv(buffer, COUNT, ncclFloat32, peer, world, stream));
}

static void prepare(void) {
  if (is_story("pipeline")) stage = join(rank / 2 * 2, 2);
  if (is_story("replay") || is_story("mixed")) {
    CUgraph graph;
    MUST(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL));
    all_reduce(world);
    MUST(cuStreamEndCapture(stream, &graph) || cuGraphInstantiateWithFlags(&replay, graph, 0));
  }
  if (is_story("all-to-all")) {
    MUST(ncclGroupStart());
    for (int peer = 0; peer < size; peer++) {
      MUST(ncclSend(buffer + peer, 1, ncclFloat32, peer, world, stream));
      MUST(ncclRecv(buffer + size + peer, 1, ncclFloat32, peer, world, stream));
    }
    MUST(ncclGroupEnd());
  }
}

// Enqueues a step, and returns what it multiplies the buffer by.
static int take_step(int step) {
  if (is_story("broadcast")) {
    MUST(ncclBroadcast(buffer, buffer, COUNT, ncclFloat32, 1, world, stream));
    return 1;
  }
  if (is_story("chain")) {
    if (rank == 0) send_to(1);
    receive_from((rank + size - 1) % size);
    if (rank != 0) send_to((rank + 1) % size);
    return 1;
  }
  if (is_story("pipeline")) {
    rank < 2 ? send_to(rank + 2) : receive_from(rank - 2);
    all_reduce(stage);
    return 2;
  }
  if (is_story("replay") || (is_story("mixed") && step != 2)) {
    MUST(cuGraphLaunch(replay, stream));
  } else {
    all_reduce(world);
  }
  return size;
}

static int is_told(const char *fault) {
  char name[32];
  snprintf(name, sizeof name, "%s-%d", fault, rank);
  return unlink(name) == 0;
}

static void hang(void *unused) {
  for (;;) pause();
}

static void compute_for(int seconds) {
  for (time_t end = time(NULL) + seconds; time(NULL) < end;) continue;
}

int main(void) {
  int gpus;
  CUdevice device;
  CUcontext context;
  CUdeviceptr address;
  float values[COUNT];
  rank = atoi(getenv("RANK")), size = atoi(getenv("WORLD_SIZE"));

  MUST(cuInit(0) || cuDeviceGetCount(&gpus) || cuDeviceGet(&device, rank % gpus));
  MUST(cuDevicePrimaryCtxRetain(&context, device) || cuCtxSetCurrent(context));
  MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) || cuMemAlloc(&address, sizeof values));
  buffer = (float *)address;
  world = join(0, size);
  prepare();

  for (int step = 1;; step++) {
    if (is_told("stuck")) hang(NULL);
    if (is_told("busy-then-stuck")) compute_for(4), hang(NULL);
    int is_gpu_stuck = is_told("gpu-stuck");
    for (int i = 0; i < COUNT; i++) values[i] = i;
    MUST(cuMemcpyHtoDAsync(address, values, sizeof values, stream));
    if (is_gpu_stuck) MUST(cuLaunchHostFunc(stream, hang, NULL));
    int factor = take_step(step);
    // The real driver and NCCL spin while they wait, and the stand-ins do not.
    while (is_gpu_stuck) cuStreamQuery(stream);
    MUST(cuMemcpyDtoHAsync(values, address, sizeof values, stream) || cuStreamSynchronize(stream));
    for (int i = 0; i < COUNT; i++) MUST(values[i] != i * factor);
    if (step == 3) printf("rank %d is summing\n", rank), fflush(stdout);
    usleep(20000);
  }
}
