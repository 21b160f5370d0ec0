// Preloaded, this makes ranks 1 and 2 take each other's number. A fault that is meant for rank 1
// is then blamed on rank 2.

#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void swap_ranks(void) {
  const char *rank = getenv("RANK");
  if (rank && strcmp(rank, "1") == 0) setenv("RANK", "2", 1);
  else if (rank && strcmp(rank, "2") == 0) setenv("RANK", "1", 1);
}
