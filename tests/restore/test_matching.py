"""The order of matchers, with a model that belongs to no framework."""

import dataclasses

import pytest

import weightsvc
from tests.values import counting
from weightsvc._checkpoint.boxes import whole
from weightsvc._restore.layouts import LayoutRule
from weightsvc._restore.matching import Answer, Conventions, by_name
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Options, make_plan
from weightsvc._restore.resize import ResizeRule
from weightsvc._restore.scopes import ScopeRule


def plan_with(matchers, source, names=("a/w", "b/w"), layouts=None):
    model = LiveModel("net", [LiveVariable([name], (2,), "float32", {whole((2,)): None}) for name in names])
    conventions = Conventions(model, LayoutRule(layouts, model))
    conventions.matchers = lambda: matchers
    return make_plan(
        conventions, ScopeRule(None, source, model), Options(ResizeRule(None, model), False, False)
    )


def sources_of(plan):
    return {match.target.name: match.stored.name for match in plan.matched}


@pytest.fixture
def source():
    return weightsvc.open(dict.fromkeys(("a/w", "b/w", "c/w"), counting(2)))


def test_the_first_answer_wins_and_later_matchers_are_asked_only_the_rest(source):
    asked = []

    def second(search):
        asked.extend(wanted.name for wanted in search.wanted)
        return by_name(search)

    plan = plan_with([lambda _: Answer({"a/w": source["c/w"]}), second], source)
    assert (sources_of(plan), asked) == ({"a/w": "c/w", "b/w": "b/w"}, ["b/w"])
    assert plan.unused == (source["a/w"],)


def test_what_a_matcher_bars_is_not_found_by_its_name(source):
    def by_identity(_):
        return Answer({"a/w": source["b/w"]}, barred={"b/w": {source["b/w"]}})

    plan = plan_with([by_identity, by_name], source)
    assert (sources_of(plan), [wanted.name for wanted in plan.missing]) == ({"a/w": "b/w"}, ["b/w"])


def test_another_spelling_counts_only_if_one_variable_has_it():
    source = weightsvc.open(dict.fromkeys(("a.b.w", "c.d/w", "c/d.w"), counting(2)))
    plan = plan_with([by_name], source, ("a/b/w", "c/d/w"), layouts="torch")
    assert (sources_of(plan), [wanted.name for wanted in plan.missing]) == ({"a/b/w": "a.b.w"}, ["c/d/w"])


def test_a_plan_cannot_be_changed(source):
    plan = plan_with([by_name], source)
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.missing = ()
    assert not any(isinstance(value, list | dict | set) for value in vars(plan).values())
