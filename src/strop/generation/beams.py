"""Beam search, with the scores and the stopping rule of transformers. Each beam is a row of the pass."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from strop.errors import InputError
from strop.generation.rules import GenerationConfig
from strop.generation.sampling import Logprob, highest, log_total, logprob_of
from strop.generation.search import Caches, Search, SingleSearch, Task


def search_for(task: Task, caches: Caches, config: GenerationConfig) -> Search:
    sampling = task.sampler.sampling
    if not sampling.has_beams:
        return SingleSearch(task, caches)
    length_penalty = config.length_penalty if sampling.length_penalty is None else sampling.length_penalty
    return BeamSearch(task, caches, length_penalty, config.early_stopping)


class _Beam(NamedTuple):
    tokens: list[int]
    score: float  # the sum of its tokens' log-probabilities; once it has ended, over its length's penalty
    logprobs: list[Logprob]


class BeamSearch(Search):
    """No token is settled before the end.

    With `early_stopping` true, it ends once it has as many answers as beams. If false, it also waits until the best
    beam scores less than them all; and with "never", until that beam could not catch up at any length.
    """

    def __init__(self, task: Task, caches: Caches, length_penalty: float, early_stopping: bool | str) -> None:
        super().__init__(task, caches)
        self._width = task.sampler.sampling.beams or 1
        self._length_penalty, self._early_stopping = length_penalty, early_stopping
        self._beams = [_Beam([], 0.0, [])]
        self._answers: list[_Beam] = []  # the best first

    def _choose(self, logits: np.ndarray) -> None:
        task, length = self.task, len(self._beams[0].tokens) + 1
        beams: list[_Beam] = []
        parents = []
        for rank, (parent, beam) in enumerate(self._continuations(logits)):
            if beam.tokens[-1] in task.ends or length == task.most:
                if rank < self._width:
                    self._answers.append(beam._replace(score=beam.score / length**self._length_penalty))
            elif len(beams) < self._width:
                beams.append(beam)
                parents.append(parent)
        self._answers = sorted(self._answers, key=lambda answer: -answer.score)[: self._width]
        if beams and self._may_improve(beams[0].score, length):
            self._rows = [(self._rows[parent][0].copy(), beam.tokens[-1:]) for parent, beam in zip(parents, beams)]
            self._beams = beams
        else:
            self._settle()

    def _continuations(self, scores: np.ndarray) -> list[tuple[int, _Beam]]:
        """The best beams that are one token longer, each with its parent's place; enough for a full set to go on.

        `scores` come as logits, and become the sums of log-probabilities in place.
        """
        sampler, unadjusted = self.task.sampler, []
        alternatives = sampler.sampling.logprobs
        for row, beam in zip(scores, self._beams):
            row -= log_total(row)
            if alternatives is not None:
                unadjusted.append(row.copy())
            sampler.adjust(row, beam.tokens)
            row += beam.score
        found = []
        for place in highest(scores.ravel(), max(2, 1 + len(self.task.ends)) * self._width).tolist():
            parent, token = divmod(place, scores.shape[1])
            if scores[parent, token] == -np.inf:
                break
            tokens, _, logprobs = self._beams[parent]
            if alternatives is not None:
                logprobs = [*logprobs, logprob_of(token, unadjusted[parent], alternatives)]
            found.append((parent, _Beam([*tokens, token], float(scores[parent, token]), logprobs)))
        return found

    def _may_improve(self, best_score: float, length: int) -> bool:
        if len(self._answers) < self._width:
            return True
        if self._early_stopping is True:
            return False
        if self._early_stopping == "never" and self._length_penalty > 0:
            length = self.task.most or length
        return best_score / length**self._length_penalty > self._answers[-1].score

    def _settle(self) -> None:
        if not self._answers:
            raise InputError("every token is forbidden, so no beam can go on")
        tokens, self.score, logprobs = self._answers[0]
        has_stopped = tokens[-1] in self.task.ends
        self.tokens += tokens[:-1] if has_stopped else tokens
        self.logprobs += logprobs[: len(self.tokens)]
        self._rows[0][0].rewind(len(self.task.prompt))  # what follows the prompt is some other beam's
        self.finish("stop" if has_stopped else self.task.cut)
