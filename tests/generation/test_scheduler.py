"""The server's scheduler: what goes into each pass, against answers that run alone."""

import queue

import pytest

from strop.server.scheduler import CHUNK_BESIDE_ANSWERS, Job, Scheduler


def run_together(decoder, answers, watch=None, parallel=4, cache_bytes=1 << 30):
    """Each answer's text or error, and each pass as its rows' lengths. `watch` sees a pass before it runs."""
    run, passes, ended = decoder.engine.run, [], queue.Queue()

    def noting(rows):
        passes.append([len(tokens) for _, tokens in rows])
        if watch:
            watch(rows, scheduler, jobs)
        return run(rows)

    def job_for(i, answer):
        def report(piece):
            if isinstance(piece, Exception) or answer.reason:
                ended.put((i, piece if isinstance(piece, Exception) else answer.text))

        return Job(answer, report)

    decoder.engine.run = noting
    scheduler, jobs = Scheduler(decoder.engine, parallel, cache_bytes), [*map(job_for, range(len(answers)), answers)]
    with scheduler._changed:
        for job in jobs:
            scheduler.submit(job)
    results = {}
    while any(i not in results and not job.is_cancelled for i, job in enumerate(jobs)):
        results.update([ended.get(timeout=30)])
    scheduler.close()
    del decoder.engine.run
    return results, passes


def test_answers_share_passes_and_are_what_they_would_be_alone(decoder):
    requests = [([1, 2], {"max_tokens": 40}), ([3] * 650, {"max_tokens": 5}), ([4], {"max_tokens": 9, "beams": 3})]
    requests += [([i, 5], {"max_tokens": 3 * i, "top_k": 9, "seed": i}) for i in range(6)]
    results, passes = run_together(decoder, [decoder.generate(prompt, **options) for prompt, options in requests])
    assert results == {i: decoder.generate(prompt, **options).text for i, (prompt, options) in enumerate(requests)}
    assert max(map(len, passes)) == 4 + 2 and len(passes) < 50
    assert max(map(sum, passes[1:])) <= CHUNK_BESIDE_ANSWERS + 5


def test_a_cancelled_answer_gives_up_its_place_at_once(decoder):
    answers = [decoder.generate([i], max_tokens=20) for i in (1, 2)]
    results, passes = run_together(decoder, answers, lambda rows, scheduler, jobs: scheduler.cancel(jobs[0]), 1)
    assert list(results) == [1] and len(passes) == 1 + 20
    assert (answers[0].reason, answers[0].search.nbytes) == ("interrupted", 0)


def test_a_failure_ends_only_its_own_answer(decoder, caplog):
    def fail(rows, scheduler, jobs):
        if any(len(tokens) == 7 for _, tokens in rows):
            raise RuntimeError("the words of a prompt".upper())

    results, _ = run_together(decoder, [decoder.generate([1] * n, max_tokens=5) for n in (7, 2)], fail)
    assert results[0].status == 500 and results[1] == decoder.generate([1, 1], max_tokens=5).text
    assert "RuntimeError" in caplog.text and "PROMPT" not in caplog.text + str(results[0])


@pytest.mark.parametrize(("cache_bytes", "survivors"), [(80_000, [1]), (1000, [])])
def test_caches_are_bounded(cache_bytes, survivors, decoder):
    answers = [decoder.generate([1] * n, max_tokens=9) for n in (200, 2)]
    results, _ = run_together(decoder, answers, cache_bytes=cache_bytes)
    assert [i for i in results if isinstance(results[i], str)] == survivors and results[0].code == "cache_exhausted"
