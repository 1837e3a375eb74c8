"""The planner's promises, over random recipe graphs and histories of edits."""

from dataclasses import replace
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from mpiforge.channel.local import Contents
from mpiforge.config.variants import load_config
from mpiforge.planning.available import Available
from mpiforge.planning.packages import describe, in_order
from mpiforge.planning.plan import plan
from mpiforge.planning.resolve import Resolution
from mpiforge.recipes.rendering import RenderedRecipe

TARGETS = load_config().targets[:2]


@st.composite
def graphs(draw):
    names = draw(st.permutations("abcdef"))
    return {
        name: draw(st.frozensets(st.sampled_from(names[:index]))) if index else frozenset()
        for index, name in enumerate(names)
    }


def steps_for(graph, revisions, records, target=TARGETS[0]):
    recipes = [
        RenderedRecipe(
            folder=Path(name),
            digest=str(revisions.get(name, 0)),
            name=name,
            version="1",
            subdir="linux-64",
            variant={"target": target.id} if name in "ab" else {},
            requirements=graph[name],
            host_specs=(),
            sources=(),
            path_digests={},
            has_tests=True,
            has_licence=True,
        )
        for name in sorted(graph)
    ]
    numbers = {record.package: record.build_number for record in records}
    available = Available(Contents(records, numbers), records, numbers)
    packages = {}
    for recipe in in_order(recipes, ()):
        packages[recipe.name] = describe(target, recipe, (), packages, (), {})
    steps = plan(Resolution(list(packages.values()), available, {})).steps
    # Resolving fetches the sources of exactly what will be built.
    lacking = [package.recipe.name for package in available.lacking(packages.values())]
    assert lacking == [step.record.package for step in steps if step.action == "build"]
    return steps


def built(steps):
    return [replace(step.record, sha256="0") for step in steps if step.action == "build"]


def depends_on(graph, name, other):
    return name == other or any(depends_on(graph, need, other) for need in graph[name])


@given(graphs(), st.sampled_from("abcdef"))
def test_an_edit_rebuilds_exactly_its_dependents_in_order(graph, edited):
    steps = steps_for(graph, {edited: 1}, built(steps_for(graph, {}, [])))
    order = [step.record.package for step in steps]
    assert all(order.index(need) < order.index(name) for name in graph for need in graph[name])
    assert {record.package for record in built(steps)} == {
        name for name in graph if depends_on(graph, name, edited)
    }


@given(graphs())
def test_building_one_target_never_outdates_another(graph):
    records = []
    for target in TARGETS:
        records += built(steps_for(graph, {}, records, target))
    assert [built(steps_for(graph, {}, records, target)) for target in TARGETS] == [[], []]


edits = st.tuples(st.sampled_from("abcdef"), st.integers(0, 1), st.sampled_from(TARGETS))


@given(graphs(), st.lists(edits, min_size=1, max_size=8))
def test_any_history_settles_with_unique_names_and_the_newest_build_in_use(graph, history):
    revisions, records = {}, []
    for name, revision, target in history:
        revisions[name] = revision
        records += built(steps_for(graph, revisions, records, target))
        settled = steps_for(graph, revisions, records, target)
        assert built(settled) == []
        stems = {step.record.stem for step in settled}
        for record in (step.record for step in settled):
            assert set(record.built_against.values()) <= stems
            assert record.build_number == max(
                other.build_number
                for other in records
                if (other.package, other.configuration) == (record.package, record.configuration)
            )
    assert len({(record.package, record.build_number) for record in records}) == len(records)
