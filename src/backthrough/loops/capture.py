"""Capture one run of a loop's steps: find its recipe, run that as a scan, and check what was assumed."""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
from types import FunctionType
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from backthrough.engine import torch_private
from backthrough.engine.places import raised_at
from backthrough.engine.watching import watcher
from backthrough.loops.guards import Survey
from backthrough.loops.kernels import Compiler, follow
from backthrough.loops.objects import Numbering, Scene
from backthrough.loops.proof import check_against_python
from backthrough.loops.pure import random_state
from backthrough.loops.recipe import CHOOSE, Recipe, outcomes_of
from backthrough.loops.records import Memory
from backthrough.loops.rows import rows_of
from backthrough.loops.sequences import Sequence
from backthrough.loops.symbolic.audit import Reach
from backthrough.loops.symbolic.numbers import Run
from backthrough.loops.symbolic.step import Lessons, Outcomes, Step
from backthrough.loops.symbolic.stops import Again, NotYet, Refusal, failure, this_thread
from backthrough.loops.syntax.rewriting import Site
from backthrough.loops.unused import Backward

LONGEST_OPENING = 2

_MOST_TRIES = 200  # Each function that the step calls takes one, the first time.
_LONGEST_RUN = 1 << 17
_MOST_PATHS = 6

_shared: WeakKeyDictionary[Site, tuple[Reach, Compiler]] = WeakKeyDictionary()


class _Done(NamedTuple):
    """The kernels have taken so many steps, and Python has not yet been told."""

    recipe: Recipe
    scene: Scene
    steps: int
    after: int  # So many must follow as Python.
    states: list[Tensor]
    series: list[Tensor]  # These are the outputs, the tests and any kept states, with time first.
    backward: Backward | None = None

    @property
    def tests(self) -> list[Tensor]:
        return self.series[self.recipe.pure.outputs :][: sum(map(len, self.recipe.paths))]

    def cut(self, steps: int) -> "_Done":
        """Undo the later steps of a run that has kept its states."""
        states = [each[steps - 1] for each in self.series[-len(self.states) :]]
        return self._replace(steps=steps, states=states, series=[each[:steps] for each in self.series])


class Capture:
    def __init__(self, site: Site, function: FunctionType, sequence: Sequence, memory: Memory) -> None:
        self.site, self.function, self.sequence, self.memory = site, function, sequence, memory
        self.reach, self.compiler = _shared.get(site) or _shared.setdefault(
            site, (Reach(), Compiler(site.writes_its_inputs))
        )
        self.kernels = ""  # It describes those of the last run.
        if not self.reach.knows(function.__code__, function.__globals__):
            self.reach.learn(function.__code__, function.__globals__)

    def run_from(self, start: int) -> tuple[int, int]:
        """Return the steps taken, and how many must follow as Python. A `Refusal` leaves everything as it was."""
        try:
            return self._run_from(start)
        finally:
            while this_thread.signals:
                signal.raise_signal(this_thread.signals.pop(0))

    def _run_from(self, start: int) -> tuple[int, int]:
        rewind = random_state()
        try:
            recipe, scene, steps, after, states, outputs, backward = self._with_any_lessons(start, rewind)
        except (Refusal, Exception) as cause:
            if _is_a_checkpoints(cause):
                raise
            rewind()
            refusal = cause if isinstance(cause, Refusal) else failure(cause)
            refusal.place = refusal.place or raised_at(refusal)
            raise refusal from None
        self.kernels = recipe.kernels

        def split(number: int, series: Tensor, count: int) -> Iterable[Tensor]:
            used = backward.used[number] if backward else set()
            return rows_of(series if count == steps else series[:count], self.site, used)

        recipe.ending.apply(scene, steps, states, outputs, split)
        return steps, after

    def _with_any_lessons(self, start: int, rewind: Callable[[], None]) -> _Done:
        """The lessons of an earlier call may not fit this one, so they are never the last word."""
        if self.memory.lessons != Lessons():
            try:
                return self._attempt(start, rewind)
            except NotYet:
                raise
            except (Refusal, Exception) as cause:
                if _is_a_checkpoints(cause):
                    raise
                self.memory.lessons = Lessons()
                rewind()
        return self._attempt(start, rewind)

    def _attempt(self, start: int, rewind: Callable[[], None]) -> _Done:
        """Run the kernels until they have followed the data's own paths, as far as those can be compiled."""
        memory, lessons = self.memory, self.memory.lessons
        recipe, scene = self._recipe(start, rewind)
        if (look := watcher()) is not None:
            results = follow(look, recipe, scene.objects, str(self.site))
            return _Done(recipe, scene, recipe.steps, recipe.after, *results)
        tried: set[frozenset[Outcomes]] = set()
        end = None  # Python must take over here, ahead of a step that goes a way of its own.
        while True:
            done = self._run(recipe, scene, min(recipe.steps, end or memory.horizon or recipe.steps), rewind)
            taken, new, at = _paths_taken(done)
            if new in lessons.exits or (new and len(recipe.paths) >= _MOST_PATHS):
                end = self._end_before(at, start, recipe)
                if not recipe.pure.keeps_states:
                    rewind()
                    continue
                taken, new, _ = _paths_taken(done := done.cut(end))
            if new and not start and len(recipe.paths) == 1:
                self._check_opening(done.tests, at)
            if taken != recipe.paths:
                if frozenset(taken) in tried:
                    raise Refusal("branches on its data in too many ways", CHOOSE, recipe.test_place)
                tried.add(frozenset(taken))
                rewind()
                recipe, scene = self._with_paths(taken, new, start, rewind)
            elif done.steps in (end, recipe.steps):
                self._prove(recipe, scene, start, rewind)
                return done._replace(after=recipe.renewal + 1) if done.steps == end else done
            else:
                memory.horizon = 4 * done.steps
                rewind()

    def _run(self, recipe: Recipe, scene: Scene, steps: int, rewind: Callable[[], None]) -> _Done:
        has_rows = recipe.appends and torch.is_grad_enabled()
        backward = Backward(recipe.pure, recipe.appends, steps, rewind) if has_rows else None
        states, series = self.compiler.run(recipe, scene.objects, steps, backward)
        return _Done(recipe, scene, steps, recipe.after, states, series, backward)

    def _check_opening(self, tests: list[Tensor], at: int) -> None:
        """A path that only the first steps seem to take, as after `if (h == 0).all():`, is left to Python."""
        if 0 < at <= LONGEST_OPENING and not reduce(torch.logical_and, tests)[at:].any():
            self.memory.opening, self.memory.lessons.paths = at, [()]
            raise NotYet("takes its first steps apart", steps=at)

    def _end_before(self, at: int, start: int, recipe: Recipe) -> int:
        """The data leaves the kernels' paths at this step of the run. The next call is likely to go about as far."""
        self.memory.horizon = max(at + at // 2, 2 * recipe.fewest)
        if (end := at - recipe.renewal) < recipe.fewest:
            if start + end < recipe.fewest:
                self.memory.opening = recipe.fewest + recipe.renewal
            raise NotYet("ends or branches on its data too soon to gain", CHOOSE, at + 1, recipe.test_place)
        return end

    def _with_paths(
        self, paths: list[Outcomes], new: Outcomes | None, start: int, rewind: Callable[[], None]
    ) -> tuple[Recipe, Scene]:
        """A new path that cannot join the others, as one that ends the loop cannot, is left to Python."""
        lessons = self.memory.lessons
        before, lessons.paths = lessons.paths, paths
        try:
            return self._recipe(start, rewind)
        except Refusal:
            if new is None:
                raise
        rewind()
        lessons.paths, lessons.exits = before, lessons.exits | {new}
        return self._recipe(start, rewind)

    def _prove(self, recipe: Recipe, scene: Scene, start: int, rewind: Callable[[], None]) -> None:
        if not recipe.is_proven and (key := hash(recipe.key)) not in self.memory.proven:
            resume = random_state()
            with _unseen_by_checkpoints():
                check_against_python(recipe, scene, self.function, self.sequence, start, self.reach, rewind)
            resume()
            self.memory.proven.add(key)
        recipe.is_proven = True

    def _recipe(self, start: int, rewind: Callable[[], None]) -> tuple[Recipe, Scene]:
        """Take the recipe of an earlier call that found all the same, or else make one from symbolic steps."""
        memory, lessons, left = self.memory, self.memory.lessons, len(self.sequence) - start
        survey = kept = None
        if memory.has_compiled and memory.is_worth_a_survey():
            # A survey reaches a little further than a step does, and may meet what it cannot sum up.
            with suppress(Refusal, RuntimeError, TypeError):
                found = Survey(self.function, self.sequence, self.reach, lessons)
                key = found.key, start, left, tuple(lessons.paths), bool(lessons.exits)
                survey, kept = found, memory.recipes.get(key)
        if survey and kept and (scene := survey.scene_for(kept)):
            memory.note_reuse()
            return kept.recipe, scene
        steps, number = self._paths(start, lessons), Numbering()
        rewind()
        recipe = Recipe(self.site, steps, start, left, bool(lessons.exits), number)
        scene = Scene(number.objects, steps[0].heap.carried, [items for items, _ in steps[0].sinks])
        if survey and recipe.paths == lessons.paths and (kept := survey.keeping(recipe, scene)):
            memory.keep(key, kept)
        lessons.paths = recipe.paths
        return recipe, scene

    def _paths(self, start: int, lessons: Lessons) -> list[Step]:
        """Take the step down each path that is known. What one teaches sends all of them round again."""
        item, sources = partial(self.sequence.stand_in, start), self.sequence.sources()
        with _unseen_by_checkpoints():
            for _ in range(_MOST_TRIES):
                run = Run(min(len(self.sequence) - start, _LONGEST_RUN))
                try:
                    steps = [
                        Step(self.function, item, sources, run, self.reach, lessons, outcomes)
                        for outcomes in lessons.paths
                    ]
                except Again:
                    continue
                return list({outcomes_of(step): step for step in steps}.values())
        raise Refusal("keeps its state in other places at each step")


def _paths_taken(done: _Done) -> tuple[list[Outcomes], Outcomes | None, int]:
    """List the paths that the data took. If it left them, add the start of the new one, and give that and its step.

    A path that was never taken must be dropped, since a weight that only it reads must get no gradient at all.
    """
    paths, steps = done.recipe.paths, done.steps
    if paths == [()]:
        return paths, None, steps
    series = iter(done.tests)
    tests = {path: [next(series) for _ in path] for path in paths}
    taken = {path: reduce(torch.logical_and, own) for path, own in tests.items()}
    counts = {path: int(at.count_nonzero()) for path, at in taken.items()}
    if sum(counts.values()) == steps:
        return [path for path in paths if counts[path]], None, steps
    at = int(reduce(torch.logical_or, taken.values()).logical_not().nonzero()[0])
    turns = ((path, [bool(test[at]) for test in own].index(False)) for path, own in tests.items())
    path, turn = max(turns, key=lambda pair: pair[1])
    new = *path[:turn], not path[turn]
    return [*paths, new], new, at


def _is_a_checkpoints(error: BaseException) -> bool:
    """A checkpoint ends its second run by an exception, once it has the tensors that it wants."""
    return type(error).__module__ == "torch.utils.checkpoint"


@contextmanager
def _unseen_by_checkpoints() -> Iterator[None]:
    with ExitStack() as stack:
        if torch_private.saved_tensors_are_hooked():
            stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
        yield
