import textwrap

import pytest
from support.harness import text_of, warm_plain, warm_watch
from support.learning_scenes import HEAD, LOOK_ALIKES, SPIKES, STUCK

SCENES = STUCK | SPIKES


def staged(folder, sources, bug):
    """One program that runs them all."""
    folder.mkdir(exist_ok=True)
    for name, source in sources.items():
        (folder / f"{name}.py").write_text(source)
    return (
        "import runpy\n"
        f"for name in {list(sources)}:\n"
        f"    runpy.run_path(name + '.py', {{'BUG': {bug}}}, '__main__')\n"
    )


def sources_of(names):
    return {name: SCENES[name].source(HEAD) for name in names}


def watched(folder, sources, bug, *options):
    run = warm_watch(folder, staged(folder, sources, bug), *options)
    assert (run.status, run.report["environment"]["internal_error"]) == (0, None), run.stderr
    assert not [c for c in run.report["checks"] if "failed with" in (c["reason"] or "")]
    return run


def mistake_in(run, name):
    """What is wrong with this scene's diagnosis; None if nothing is."""
    scene, lines = SCENES[name], SCENES[name].source(HEAD).splitlines()
    found = [f for f in run.alarms if f["location"]["file"] == f"{name}.py"]
    if [(f["rule"], f["fix"]["verified"]) for f in found] != [(scene.rule, scene.verified)]:
        return [*map(text_of, found)]
    shown = [place["line"] for place in (found[0]["location"], *found[0]["related"][:2])]
    here, also = ({n for n, t in enumerate(lines, 1) if m in t} for m in ("# here", "# also"))
    if not (here <= {shown[0]} and also <= set(shown)):
        return [lines[number - 1] for number in shown]
    missing = [word for word in scene.words if word not in text_of(found[0])]
    return (missing, text_of(found[0])) if missing else None


def mistakes_in(run, names):
    return {name: wrong for name in names if (wrong := mistake_in(run, name)) is not None}


@pytest.mark.parametrize("scenes", [STUCK, SPIKES], ids=["stuck", "spikes"])
def test_each_cause_gets_one_warning_and_the_program_runs_as_alone(tmp_path, scenes):
    run = watched(tmp_path, sources_of(scenes), True)

    assert mistakes_in(run, scenes) == {}
    assert run.stdout == warm_plain(tmp_path, staged(tmp_path, sources_of(scenes), True)).stdout


def test_fixed_twins_are_left_alone(tmp_path):
    run = watched(tmp_path, sources_of(SCENES), False)

    assert run.report["findings"] == [], run.stderr


def test_look_alikes_are_left_alone(tmp_path):
    sources = {name: HEAD + textwrap.dedent(text) for name, text in LOOK_ALIKES.items()}

    run = watched(tmp_path, sources, False)

    assert [f for f in run.report["findings"] if "learning/" in f["rule"]] == [], run.stderr


def test_causes_are_found_on_a_device_too(tmp_path):
    names = ["negative_biases", "both_halves_of_an_adapter", "missing_value_as_a_number"]

    run = watched(tmp_path, sources_of(names), True, "--like-cuda")

    assert mistakes_in(run, names) == {}


def test_skip_drops_the_update_of_a_bad_batch(tmp_path):
    sources = sources_of(["missing_value_as_a_number"])

    run = watched(tmp_path, sources, True, "--on-fault", "skip")

    assert (run.finding["rule"], run.finding["step"]) == ("learning/bad-batch", 1234 // 25)
    assert "was dropped" in run.finding["aftermath"]
    alone = warm_plain(tmp_path, staged(tmp_path, sources, True))
    assert float(run.stdout.split()[0]) < float(alone.stdout.split()[0])


COUNTS_FORWARD_PASSES = """
from firstfault.frameworks.torch.audit.learning import copies, lesson
copies.MOST_WORK = 1  # So that this small model is too dear to copy.
passes, forward = [], lesson.Lesson._forward
lesson.Lesson._forward = lambda *given: passes.append(1) or forward(*given)
x, y = torch.randn(2560, 8), torch.randint(4, (2560,))
{}
model = mlp(8, 16, 4)
fit(model, torch.optim.Adam(model.parameters(), 1e-3), DataLoader(TensorDataset(x, y), 32))
print(len(passes))
"""


@pytest.mark.parametrize(("line", "passes"), [("", 0), ("x = x[torch.randperm(2560)]", 32)])
def test_a_model_too_dear_to_copy_is_run_again_only_for_a_doubt_about_its_labels(
    tmp_path, line, passes
):
    run = warm_watch(tmp_path, HEAD + COUNTS_FORWARD_PASSES.format(line))

    assert passes <= int(run.stdout.split()[-1]) <= 1.25 * passes
