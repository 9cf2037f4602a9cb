"""Puts the rows of concurrent answers into each pass over the weights. Answers join and leave between passes."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from strop.generation.engine import Engine, Row
from strop.generation.stream import Generation
from strop.server.errors import ApiError

# Tokens of prompts in one pass. Answers that are being written wait for it, so then it has fewer.
CHUNK_ALONE, CHUNK_BESIDE_ANSWERS = 512, 64


@dataclass(eq=False)
class Job:
    """After each pass that gives tokens, `report` gets their text; if the answer fails, the exception.

    It is called on the scheduler's thread, and must be quick.
    """

    answer: Generation
    report: Callable[[str | Exception], None]
    is_cancelled: bool = False


class Scheduler:
    """Runs up to `parallel` jobs, in the order in which they came, while their caches fit `cache_bytes`."""

    def __init__(self, engine: Engine, parallel: int, cache_bytes: int) -> None:
        self._engine, self._parallel, self._cache_bytes = engine, parallel, cache_bytes
        self._waiting: deque[Job] = deque()
        self._running: list[Job] = []  # only the scheduler's thread touches these
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="strop-scheduler", daemon=True)
        self._thread.start()

    def submit(self, job: Job) -> None:
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()

    def cancel(self, job: Job) -> None:
        """Its place, and its cache, are free by the next pass."""
        with self._changed:
            job.is_cancelled = True
            if job in self._waiting:
                self._waiting.remove(job)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        while self._admit():
            self._step(self._running)
            self._running = [job for job in self._running if not self._has_left(job)]

    def _admit(self) -> bool:
        """Wait for work, and fill the free places. False once it is closed."""
        used = self._limit_memory()
        with self._changed:
            self._changed.wait_for(lambda: self._running or self._waiting or self._is_closed)
            # New answers need room to grow, so they wait while half of the memory is taken.
            while self._waiting and len(self._running) < self._parallel and 2 * used <= self._cache_bytes:
                self._running.append(self._waiting.popleft())
            return not self._is_closed

    def _limit_memory(self) -> int:
        """End the largest answers until the others fit, and give the bytes that those take."""
        while (used := sum(job.answer.search.nbytes for job in self._running)) > self._cache_bytes:
            largest = max(self._running, key=lambda job: job.answer.search.nbytes)
            self._running.remove(largest)
            message = f"the answers in progress need over {self._cache_bytes} bytes of cache, and this is the longest"
            _fail(largest, ApiError(503, message, code="cache_exhausted"))
        return used

    def _has_left(self, job: Job) -> bool:
        if job.is_cancelled and job.answer.reason is None:
            job.answer.search.abandon("interrupted")
        return job.answer.reason is not None

    def _step(self, jobs: list[Job]) -> None:
        readers = sum(job.answer.search.is_reading for job in jobs)
        chunk = CHUNK_ALONE if readers == len(jobs) else CHUNK_BESIDE_ANSWERS
        share = max(chunk // max(readers, 1), 1)  # so that a short prompt does not wait for a long one
        batch = []
        for job in jobs:
            try:
                if job.answer.reason is None:
                    batch.append((job, job.answer.search.rows(share)))
                else:  # no token was asked for
                    job.report("")
            except Exception as error:
                _fail(job, error)
        if batch:
            self._pass(batch)

    def _pass(self, batch: list[tuple[Job, list[Row]]]) -> None:
        try:
            logits = self._engine.run([row for _, rows in batch for row in rows])
        except Exception as error:
            if len(batch) == 1:
                _fail(batch[0][0], error)
            else:  # no cache has changed, so each can try alone, and only the guilty fail
                for each in batch:
                    self._pass([each])
            return
        for job, rows in batch:
            try:
                piece = job.answer.advance(logits[: len(rows)])
                if not job.answer.search.is_reading:
                    job.report(piece)
            except Exception as error:
                _fail(job, error)
            logits = logits[len(rows) :]


def _fail(job: Job, error: Exception) -> None:
    job.answer.search.abandon("interrupted")
    job.report(ApiError.of(error))
