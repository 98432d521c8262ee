"""doctor's options, its report, `--diff` and `--dockerfile`."""

import json
import re
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import ROOT, firstfault
from support.workshop import ALONE, GIVES_42, USES_PART, alarm, assert_clean, emulated

from firstfault.doctor import host as hosts
from firstfault.doctor.differences import differences
from firstfault.findings.report import Outcome, Report, read_report
from firstfault.launch.doctor import check
from firstfault.launch.silencing import Silencer
from firstfault.observations.reproduction import Recipe
from firstfault.render.dockerfile import dockerfile
from firstfault.render.doctor import summary


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["absent.jar"], "absent.jar: no such file"),
        (["train.py"], "use `firstfault doctor -- COMMAND`"),
        (["/dev/null"], "is not a library"),
        (["--"], "nothing to run"),
        ([".", "--", "true"], "not both"),
        ([".", "--bogus"], "unrecognized arguments"),
        (["--", "no-such-command"], "was not found"),
        (["--time-limit", "0"], "whole number above 0"),
        (["--ignore", "library/sonam"], "did you mean library/soname?"),
        (["--diff", ".", "."], "cannot read report.json"),
        (["--dockerfile", "."], "one venv or conda prefix"),
    ],
)
def test_mistake_gets_one_line(shop, arguments, complaint):
    shop.write("train.py", "pass")

    run = firstfault(shop.folder, "doctor", *arguments)

    assert (run.status, run.stdout, run.stderr.count("\n")) == (2, "", 1)
    assert complaint in run.stderr
    assert [path.name for path in shop.folder.iterdir()] == ["train.py"]


def test_folder_without_native_files_is_not_called_clean(shop):
    run = shop.doctor(".")

    assert (run.status, run.report["outcome"]["complete"]) == (2, False)
    assert "passed" not in {c["state"] for c in run.report["checks"] if "library/" in c["rule"]}


def test_another_system_says_what_is_not_checked(shop, monkeypatch):
    monkeypatch.setattr(hosts, "glibc_version", lambda: None)

    report = check([str(shop.library("libuser.so", ALONE))], [], Silencer(frozenset()), 1).report

    assert report.outcome.status == 2
    assert "Not checked: libraries and devices: only glibc's loader is known" in summary(report)


def test_finding_can_be_stored_shown_again_and_ignored(shop):
    user = shop.library("app/lib[bold]\x1b.so", USES_PART, shop.library("libgone.so", GIVES_42))

    run = shop.doctor(user)

    assert read_report(shop / "out").to_json() == run.report
    assert "lib[bold]\\x1b.so needs libgone.so" in run.stdout
    assert "libgone.so" in firstfault(shop.folder, "report", "--format", "markdown", "out").stdout
    assert_clean(shop.doctor(user, "--ignore", "library"))


def test_other_commands_do_not_import_doctor(shop):
    shop.write("train.py", "pass")

    run = firstfault(shop.folder, "run", "train.py", PYTHONPROFILEIMPORTTIME="1")

    assert "firstfault.launch.run" in run.stderr and "firstfault.doctor" not in run.stderr


def test_diff_puts_the_hidden_feature_before_the_packages(shop):
    site = shop.venv(with_mkl=True)
    shop.write(site / "numpy-1.0.dist-info/METADATA")
    for name, cpu in (("works", "Skylake-Client"), ("fails", "Skylake-Client,-aes")):
        shop.inside("doctor", "env", under=emulated(cpu), OMP_NUM_THREADS=name)
        (shop / "out").rename(shop / name)
        shop.write(site / "attrs-2.0.dist-info/METADATA")

    run = firstfault(shop.folder, "doctor", "--diff", "works", "fails")

    assert run.status == 1
    assert re.findall(r"\d\. (.*)", run.stdout) == [
        "CPU feature AES-NI (named by the finding cpu/missing-feature)",
        "variable OMP_NUM_THREADS",
        "package attrs",
        "finding cpu/missing-feature",
    ]
    assert firstfault(shop.folder, "doctor", "--diff", "works", "works").status == 0


KEYS = ["cpu", "features", "packages", "libraries", "devices", "system", "runtime", "name", "file"]
KEYS += ["shared_libraries", "variables", "examined", "program", "probes", "files", "hidden"]
FACTS = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=8,
)


@given(st.lists(st.dictionaries(st.sampled_from(KEYS), FACTS, max_size=4), min_size=2, max_size=2))
def test_diff_is_symmetric_whatever_the_reports_hold(environments):
    a, b = (
        Report(command="doctor", outcome=Outcome(status=0), environment=e) for e in environments
    )

    assert differences(a, a) == [] and summary(a)
    assert {(d.what, d.first, d.second) for d in differences(a, b)} == {
        (d.what, d.second, d.first) for d in differences(b, a)
    }


def test_dockerfile_pins_the_environment_and_says_what_it_cannot(shop):
    site = shop.venv()
    shop.write(site / "Some_Thing-1.2.dist-info/METADATA")
    shop.write(site / "mine-0.1.dist-info/direct_url.json", json.dumps({"dir_info": {}}))
    version = shop.run(shop.python, "-V").stdout.split()[1]

    run = shop.inside("doctor", "--dockerfile", MKL_CBWR="AVX2", HF_TOKEN="hf_secretsecret")

    assert (run.status, run.stdout) == (0, (shop / "out/Dockerfile").read_text())
    facts = run.report["environment"]
    assert f"{facts['system']['id']}:{facts['system']['version']}" in run.stdout
    assert version.rpartition(".")[0] in run.stdout
    for words in ("some-thing==1.2", 'ENV MKL_CBWR="AVX2"', "# - The CPU", "# - The GPU driver"):
        assert words in run.stdout
    assert "from an index: mine." in run.stdout
    assert "mine==" not in run.stdout and "secret" not in run.stdout


@given(st.text("a1.+ \n\r\\$`\"';#&", max_size=8))
def test_users_text_stays_text_in_a_dockerfile(text):
    recipe = Recipe(
        system="debian",
        release=text,
        python=text,
        cpu=text,
        packages={"good": "1.0", f"x{text}": text},
        conda_packages={text: text},
        system_packages={text: text},
        variables={"MKL_CBWR": text, "LD_PRELOAD": text},
    )

    lines = [line for line in dockerfile(recipe).split("\n") if line and not line.startswith("#")]

    for line in lines:
        assert re.match(r"(FROM|RUN|ENV|COPY|ARG) |    [\w.+=-]+( \\)?$", line)
        assert line.startswith("ENV") or not set(line) & set('$`;#"')
    assert len(shlex.split(lines[-1])) == 2 and not re.search(r"(?<!\\)(\\\\)*\$", lines[-1])


def test_docs_show_real_output_and_every_option(shop):
    page = (ROOT / "docs/doctor.md").read_text()
    jni = "int part(void); int Java_Main_answer(void) { return part(); }"
    bindings = shop.library("libbindings.so", jni, shop.library("libmkl_rt.so", GIVES_42))
    shop.archive("bindings.jar", {"linux/libbindings.so": bindings})
    shop.archive("mkl.jar", {"linux/libmkl_rt.so.2": shop.library("libmkl_rt.so.2", GIVES_42)})

    run = shop.doctor("mkl.jar", "bindings.jar", LD_LIBRARY_PATH="")

    assert alarm(run) and run.stdout[: run.stdout.index("\nmore ")].strip() in page
    options = re.findall(r"--[a-z][a-z-]+", firstfault(shop.folder, "doctor", "--help").stdout)
    assert {option for option in options if option not in page} == {"--help"}
