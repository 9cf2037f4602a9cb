/* A parallel-for on POSIX threads, for any export's run_parallel. A pool serves one caller at a time. */
#ifndef POOL_H
#define POOL_H

#include <stdint.h>

typedef void pool_task(void *context, intptr_t part);

/* `threads` counts the caller's own. Returns NULL if there is no memory. */
struct pool *pool_start(int threads);
void pool_for(void *pool, pool_task *task, void *context, intptr_t parts);
void pool_stop(struct pool *pool);

#endif
