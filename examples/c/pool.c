/* A model calls the pool for every large layer, so a worker spins for a while before it sleeps. */
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>

#define SPINS 200000
#define STOP (-1)

struct pool {
    _Alignas(64) atomic_intptr_t untaken; /* parts, or STOP */
    _Alignas(64) atomic_intptr_t unfinished;
    pool_task *task;
    void *context;
    pthread_mutex_t lock;
    pthread_cond_t posted;
    int workers;
    pthread_t *threads;
};

/* The last part goes first, so the caller, who is there before the others, keeps the same rows from layer to layer. */
static void take_parts(struct pool *pool) {
    for (intptr_t left = pool->untaken; left > 0;)
        if (atomic_compare_exchange_weak(&pool->untaken, &left, left - 1)) {
            pool->task(pool->context, left - 1);
            pool->unfinished--;
            left = pool->untaken;
        }
}

static void *work(void *argument) {
    for (struct pool *pool = argument; pool->untaken != STOP; take_parts(pool)) {
        int spins = 0;
        while (!pool->untaken && spins < SPINS) spins++;
        if (spins < SPINS) continue;
        pthread_mutex_lock(&pool->lock);
        while (!pool->untaken) pthread_cond_wait(&pool->posted, &pool->lock);
        pthread_mutex_unlock(&pool->lock);
    }
    return NULL;
}

static void post(struct pool *pool, intptr_t parts) {
    pthread_mutex_lock(&pool->lock);
    pool->untaken = parts;
    pthread_cond_broadcast(&pool->posted);
    pthread_mutex_unlock(&pool->lock);
}

struct pool *pool_start(int threads) {
    struct pool *pool = aligned_alloc(_Alignof(struct pool), sizeof *pool);
    if (!pool) return NULL;
    *pool = (struct pool){.threads = calloc((size_t)threads, sizeof(pthread_t))};
    pthread_mutex_init(&pool->lock, NULL);
    pthread_cond_init(&pool->posted, NULL);
    while (pool->threads && pool->workers < threads - 1 && !pthread_create(&pool->threads[pool->workers], NULL, work, pool))
        pool->workers++;
    return pool;
}

void pool_for(void *user, pool_task *task, void *context, intptr_t parts) {
    struct pool *pool = user;
    pool->task = task;
    pool->context = context;
    pool->unfinished = parts;
    post(pool, parts);
    take_parts(pool);
    for (long spins = 0; pool->unfinished; spins++)
        if (spins > SPINS) sched_yield();
}

void pool_stop(struct pool *pool) {
    post(pool, STOP);
    for (int i = 0; i < pool->workers; i++) pthread_join(pool->threads[i], NULL);
    pthread_cond_destroy(&pool->posted);
    pthread_mutex_destroy(&pool->lock);
    free(pool->threads);
    free(pool);
}
