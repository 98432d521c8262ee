"""Each kind of fault, built with gcc. The real loader says which twin is the faulty one."""

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support.workshop import (
    ALONE,
    GIVES_7,
    GIVES_42,
    MAIN,
    USES_PART,
    alarm,
    assert_clean,
    for_other_machine,
    require,
)


class Scene(NamedTuple):
    paths: list  # For doctor.
    loads: list | None = None  # For the real loader, if they differ; a program is run.
    variables: dict = {}  # noqa: RUF012


SCENES = {}


def scene(rule, *says):
    def register(build):
        SCENES[build.__name__] = (build, rule, says)
        return build

    return register


@scene("library/missing", "libpart.so.1", "RUNPATH (app)", "ld.so.cache")
def deleted_dependency(shop, faulty):
    part = shop.library("app/libpart.so.1", GIVES_42)
    user = shop.library("app/libuser.so", USES_PART, part, runpath="$ORIGIN")
    if faulty:
        part.unlink()
    return Scene(["app"], [user])


@scene("library/missing", "is a link to libpart.so.1.2, which does not exist")
def dead_link(shop, faulty):
    part = shop.library("app/libpart.so.1.2", GIVES_42, soname="libpart.so.1")
    (shop / "app/libpart.so.1").symlink_to(part.name)
    user = shop.library("app/libuser.so", USES_PART, part, runpath="$ORIGIN")
    if faulty:
        part.unlink()
    return Scene([user])


@scene("library/soname", "needs libpart.so,", "libpart.so.2", "--replace-needed")
def unversioned_name(shop, faulty):
    shipped = shop.library("app/libpart.so.2", GIVES_42)
    linked = shop.library("build/libpart.so", GIVES_42) if faulty else shipped
    return Scene([shipped, shop.library("app/libuser.so", USES_PART, linked)])


@scene("library/soname", "libpart.so.11", "libpart.so.12", "two different ABIs")
def other_major_release(shop, faulty):
    shipped = shop.library("app/lib/libpart.so.12", GIVES_42)
    linked = shop.library("build/libpart.so.11", GIVES_42) if faulty else shipped
    program = shop.program(
        "app/bin/run", linked, source=USES_PART + "\n" + MAIN, rpath="$ORIGIN/../lib"
    )
    return Scene(["app"], [program])


@scene("library/soname", "ln -sf libpart.so.1.2")
def link_never_made(shop, faulty):
    part = shop.library("app/libpart.so.1.2", GIVES_42, soname="libpart.so.1")
    if not faulty:
        (shop / "app/libpart.so.1").symlink_to(part.name)
    return Scene(["app"], [shop.library("app/libuser.so", USES_PART, part, runpath="$ORIGIN")])


@scene("library/unreachable", "app/deps/libpart.so", "export LD_LIBRARY_PATH=")
def wrong_run_path(shop, faulty):
    part = shop.library("app/deps/libpart.so", GIVES_42)
    folder = "$ORIGIN/lib" if faulty else "${ORIGIN}/deps"
    return Scene([shop.library("app/libuser.so", USES_PART, part, runpath=folder)])


@scene("library/unreachable", "RUNPATH is not inherited")
def runpath_is_not_inherited(shop, faulty):
    part = shop.library("app/lib/libpart.so", GIVES_42)
    user = shop.library("app/lib/libuser.so", USES_PART, part)
    search = {"runpath" if faulty else "rpath": "$ORIGIN/lib"}
    return Scene(["app"], [shop.program("app/run", user, "-Wl,-rpath-link,app/lib", **search)])


@scene("library/unreachable", "is loaded after it")
def loaded_too_late(shop, faulty):
    part = shop.library("a/libpart.so", GIVES_42)
    user = shop.library("b/libuser.so", USES_PART, part)
    return Scene([user, part] if faulty else [part, user])


@scene("library/unreachable", "libpart.so")
def origin_is_the_folder_of_the_link(shop, faulty):
    part = shop.library("app/real/libpart.so", GIVES_42)
    user = shop.library("app/real/libuser.so", USES_PART, part, runpath="$ORIGIN")
    (shop / "app/libuser.so").symlink_to(user)
    return Scene([shop / "app/libuser.so" if faulty else user])


@scene("library/shadowed", "other/libpart.so.1", "/other out of LD_LIBRARY_PATH")
def library_path_beats_runpath(shop, faulty):
    part = shop.library("app/libpart.so.1", GIVES_42)
    shop.library("other/libpart.so.1", GIVES_7)
    user = shop.library(
        "app/libuser.so", USES_PART, part, **{"runpath" if faulty else "rpath": "$ORIGIN"}
    )
    return Scene(["app"], [user], {"LD_LIBRARY_PATH": f"/nowhere;{shop / 'other'}"})


@scene("library/shadowed", "It lacks `part`")
def older_copy_on_library_path(shop, faulty):
    part = shop.library("app/libpart.so.1", GIVES_42)
    other = shop.library("other/libpart.so.1", "int older(void) { return 1; }")
    if not faulty:
        other.write_bytes(part.read_bytes())
    user = shop.library("app/libuser.so", USES_PART, part, runpath="$ORIGIN")
    return Scene([user], None, {"LD_LIBRARY_PATH": str(shop / "other")})


@scene("library/shadowed", "LD_PRELOAD")
def preloaded_copy(shop, faulty):
    part = shop.library("app/libpart.so.1", GIVES_42)
    other = shop.library("other/libpart.so.1", GIVES_7)
    user = shop.library("app/libuser.so", USES_PART, part, rpath="$ORIGIN")
    return Scene([user], None, {"LD_PRELOAD": str(other if faulty else part)})


@scene("library/shadowed", "shadowed by a system copy", "libz.so.1")
def system_copy_wins(shop, faulty):
    ours = shop.library("app/libz.so.1", 'const char *zlibVersion(void) { return "*"; }')
    source = "const char *zlibVersion(void); int answer(void) { return *zlibVersion(); }"
    user = shop.library("app/libuser.so", source, ours, runpath=None if faulty else "$ORIGIN")
    return Scene(["app"], [user])


@scene("library/duplicate", "one/libpart.so.1", "two/libpart.so.1")
def two_builds_in_load_order(shop, faulty):
    parts = [
        shop.library("one/libpart.so.1", GIVES_7),
        shop.library(f"two/libpart.so.{1 if faulty else 2}", GIVES_42),
    ]
    return Scene(
        [
            shop.library(p.with_name(f"lib{p.parent.name}.so"), USES_PART, p, runpath="$ORIGIN")
            for p in parts
        ]
    )


@scene("library/duplicate", "It lacks `part`", "is loaded first")
def two_builds_in_one_folder(shop, faulty):
    ours = shop.library("app/two/libpart.so.1", GIVES_42)
    theirs = shop.library("app/one/libpart.so.1", "int older;" if faulty else GIVES_42)
    first = shop.library("app/one/libone.so", ALONE, theirs, runpath="$ORIGIN")
    return Scene(
        ["app"], [first, shop.library("app/two/libtwo.so", USES_PART, ours, runpath="$ORIGIN")]
    )


@scene("library/openmp", "libiomp5.so and libomp.so.5", "Error #15")
def two_openmp_runtimes(shop, faulty):
    intel = Path(sys.prefix, "lib/libiomp5.so")
    require(intel.exists(), "the package mkl==2022.0.2")
    runtimes = [shop.write("one/libiomp5.so", intel.read_bytes()), "-lgomp"]
    if faulty:  # The same code under LLVM's name.
        renamed = intel.read_bytes().replace(b"\0libiomp5.so\0", b"\0libomp.so.5\0")
        runtimes[1] = shop.write("two/libomp.so.5", renamed)
    source = (
        "int omp_get_max_threads(void); int threads;"
        "__attribute__((constructor)) static void go(void) { threads = omp_get_max_threads(); }"
    )
    names = ("one/libone.so", "two/libtwo.so")
    return Scene(
        [
            shop.library(name, source + ALONE, runtime, runpath="$ORIGIN")
            for name, runtime in zip(names, runtimes, strict=True)
        ]
    )


@scene("library/openmp", "both GNU's OpenMP runtime")
def two_copies_of_libgomp(shop, faulty):
    gomp = Path(shop.run("gcc", "-print-file-name=libgomp.so.1").stdout.strip())
    renamed = gomp.read_bytes().replace(b"\0libgomp.so.1\0", b"\0libgomp.so.9\0")
    second = shop.write("two/libgomp.so.9", renamed) if faulty else gomp
    sets = "int omp_set_num_threads(int); __attribute__((constructor)) void go(void) { %s; }"
    reads = "int omp_get_max_threads(void); int answer(void) { return omp_get_max_threads(); }"
    first = shop.library("one/libone.so", sets % "omp_set_num_threads(42)", gomp)
    return Scene([first, shop.library("two/libtwo.so", reads, second, runpath="$ORIGIN")])


@scene("library/unreachable", "a/libpart.so")
def loaded_library_answers_to_its_soname_only(shop, faulty):
    soname = [] if faulty else ["-Wl,-soname,libpart.so"]
    part = shop.compile("a/libpart.so", GIVES_42, "-shared", "-fPIC", *soname)
    return Scene([part, shop.library("b/libuser.so", USES_PART, "-La", "-lpart")])


@scene("library/symbol", "most likely belongs to app/libpart.so")
def broken_library_among_sound_ones(shop, faulty):
    keeps = "int keep(void) { return 0; }"
    part = shop.library("app/libpart.so", GIVES_42 + keeps)
    source = "int keep(void), part(void); int answer(void) { return keep() + part(); }"
    user = shop.library("app/libuser.so", source, part, runpath="$ORIGIN")
    shop.library("app/libsound.so", ALONE)
    if faulty:
        shop.library(part, keeps)
    return Scene(["app"], [user])


@scene("library/symbol", "`engine::run(int)`", "libengine.so")
def removed_function(shop, faulty):
    source = "namespace engine { int run(%s) { return 42; } }"
    engine = shop.library("app/libengine.so", source % "int", language="c++")
    uses = 'namespace engine { int run(int); } extern "C" int answer() { return engine::run(1); }'
    user = shop.library("app/libop.so", uses, engine, runpath="$ORIGIN", language="c++")
    if faulty:
        shop.library(engine, source % "long", language="c++")
    return Scene(["app"], [user])


@scene("library/symbol", "`table`")
def removed_variable(shop, faulty):
    part = shop.library("app/libpart.so", "int table = 42;")
    source = "extern int table; int answer(void) { return table; }\n" + MAIN
    program = shop.program("app/run", part, "-no-pie", "-fno-pic", source=source, runpath="$ORIGIN")
    if faulty:
        shop.library(part, "int chair = 42;")
    return Scene([program])


@scene("library/symbol", "different C++ ABIs", "-D_GLIBCXX_USE_CXX11_ABI=1", "engine::size(")
def other_string_abi(shop, faulty):
    # Declared as libstdc++ declares it, without the seconds that its header takes to compile.
    text = (
        "namespace std { template<class> struct char_traits; template<class> class allocator; %s"
        "template<class C, class T = char_traits<C>, class A = allocator<C>> "
        "class basic_string; %s }"
        "namespace engine { int size(const std::basic_string<char> *); }"
    )
    new, old = text % ("inline namespace __cxx11 {", "}"), text % ("", "")
    defines = "int engine::size(const std::basic_string<char> *) { return 42; }"
    engine = shop.library("app/libengine.so", new + defines, language="c++")
    uses = (old if faulty else new) + 'extern "C" int answer() { return engine::size(0); }'
    return Scene([shop.library("app/libop.so", uses, engine, runpath="$ORIGIN", language="c++")])


def versioned(shop, name, *versions):
    script = " ".join(
        f"{version} {{ {'global: part;' * (n == 0)} }};" for n, version in enumerate(versions)
    )
    return shop.library(name, GIVES_42, f"-Wl,--version-script={shop.write('map', script)}")


@scene("library/symbol-version", "GLIBCXX_3.4.30", "newest of that series is GLIBCXX_3.4.9")
def older_runtime(shop, faulty):
    part = versioned(shop, "app/libpart.so.6", "GLIBCXX_3.4.30")
    user = shop.library("app/libuser.so", USES_PART, part, runpath="$ORIGIN")
    if faulty:
        versioned(shop, part, "GLIBCXX_3.4", "GLIBCXX_3.4.9")
    return Scene(["app"], [user])


@scene("library/symbol-version", "GLIBC_9.99", "older Linux")
def newer_glibc(shop, faulty):
    newer = [versioned(shop, "build/libm.so.6", "GLIBC_9.99")] if faulty else ["-lm"]
    return Scene([shop.library("app/libuser.so", USES_PART if faulty else ALONE, *newer)])


@scene("library/symbol", "part@CUDA_12.4")
def symbol_in_another_version(shop, faulty):
    part = versioned(shop, "app/libpart.so.12", "CUDA_12.4", "CUDA_12.1")
    user = shop.library("app/libuser.so", USES_PART, part, runpath="$ORIGIN")
    if faulty:
        versioned(shop, part, "CUDA_12.1", "CUDA_12.4")
    return Scene([user])


@scene("library/architecture", "passes over it")
def dependency_for_another_machine(shop, faulty):
    part = shop.library("app/b/libpart.so", GIVES_42)
    user = shop.library("app/libuser.so", USES_PART, part, runpath="$ORIGIN/a:$ORIGIN/b")
    for_other_machine(shop.write("app/a/libpart.so", part.read_bytes()))
    if faulty:
        part.unlink()
    return Scene(["app"], [user])


@scene("library/architecture", "libuser.so is built for")
def file_for_another_machine(shop, faulty):
    user = shop.library("libuser.so", ALONE)
    return Scene([for_other_machine(user) if faulty else user])


@scene("library/corrupt", "Git LFS pointer", "the search ends there")
def pointer_file_stops_the_search(shop, faulty):
    part = shop.library("app/b/libpart.so", GIVES_42)
    shop.write("app/a/libpart.so", "version https://git-lfs.example/spec/v1\n" + "oid 0\n" * 20)
    folders = "$ORIGIN/a:$ORIGIN/b" if faulty else "$ORIGIN/b:$ORIGIN/a"
    return Scene([shop.library("app/libuser.so", USES_PART, part, runpath=folders)])


@pytest.mark.parametrize("name", SCENES)
@pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "twin"])
def test_verdict_is_the_real_loaders(shop, host, name, faulty):
    build, rule, says = SCENES[name]
    paths, loads, variables = build(shop, faulty)
    loads = loads or paths

    real = shop.run(*([] if loads[0].name == "run" else [host]), *loads, **variables)
    run = shop.doctor(*paths, **variables)

    assert (real.stdout != "42\n") == faulty, real.stderr
    if not faulty:
        assert_clean(run)
        return
    finding = alarm(run)
    assert (run.status, finding["rule"]) == (1, rule)
    for words in says:
        assert words in finding["text"]
    assert {"rule": rule, "state": "failed", "reason": None} in run.report["checks"]


def test_program_that_openmp_ended_gets_one_finding(shop, host):
    run = shop.doctor("--", host, *two_openmp_runtimes(shop, faulty=True).paths)

    assert "OMP: Error #15" in run.stderr
    assert (alarm(run)["rule"], alarm(run)["severity"]) == ("library/openmp", "error")


def test_executable_stack_is_a_fault_where_glibc_refuses_it(shop, host):
    newer = Path(os.environ.get("FIRSTFAULT_TEST_GLIBC", "/nonexistent"))
    require(newer.is_dir(), "FIRSTFAULT_TEST_GLIBC: a folder with glibc 2.41 or later")
    loader = [next(newer.glob("ld-linux*")), "--library-path", newer]
    doctor = [*loader, sys.executable, "-m", "firstfault", "doctor", "--out", "out"]
    faulty = shop.library("libasks.so", ALONE, "-Wl,-z,execstack")
    twin = shop.library("libtwin.so", ALONE)
    linked = shop.program("run", faulty, runpath="$ORIGIN")

    assert "cannot enable executable stack" in shop.run(*loader, host, faulty).stderr
    assert alarm(shop.run(*doctor, faulty))["rule"] == "library/executable-stack"
    for healthy, command in [(twin, [host, twin]), (linked, [linked])]:
        (shop / "out/report.json").unlink()
        assert shop.run(*loader, *command).stdout == "42\n"
        assert_clean(shop.run(*doctor, healthy))


def test_executable_stack_is_a_note_where_the_loader_grants_it(shop, host):
    library = shop.library("libasks.so", ALONE, "-Wl,-z,execstack")

    is_granted = shop.run(host, library).status == 0
    (finding,) = shop.doctor(library).report["findings"]

    assert finding["severity"] == ("note" if is_granted else "error")


def test_plug_in_that_nothing_loads_is_no_fault(shop):
    absent = shop.library("build/libvendor.so.3", GIVES_42)
    shop.library("app/plugins/libaccelerate.so", USES_PART, absent)
    shop.program("app/run", source=ALONE + "\n" + MAIN)

    run = shop.doctor("app")

    assert_clean(run)
    idle = run.report["environment"]["examined"]["idle_plug_ins"]
    assert idle == {"app/plugins/libaccelerate.so": "needs libvendor.so.3"}


def test_plug_in_below_the_library_that_it_extends_is_no_fault(shop):
    core, absent = shop.library("app/libcore.so", ALONE), shop.library("libvendor.so.3", GIVES_42)
    shop.library("app/more/libgpu.so", USES_PART, core, absent, runpath="$ORIGIN/..")

    assert_clean(shop.doctor("app"))


def test_plug_in_may_use_what_its_host_defines_and_has_loaded(shop):
    core = shop.library("app/lib/libcore.so", "int core;")
    source = "extern int core; int part(void); int answer(void) { return part() + core; }"
    shop.library("app/plugins/libplugin.so", source, core)
    opens = (
        "#include <dlfcn.h>\n" + GIVES_42 + "int main(void) {"
        'void *plugin = dlopen("app/plugins/libplugin.so", RTLD_NOW);'
        'return ((int (*)(void)) dlsym(plugin, "answer"))(); }'
    )
    program = shop.program("app/run", core, "-rdynamic", source=opens, runpath="$ORIGIN/lib")

    assert shop.run(program).status == 42
    assert_clean(shop.doctor("app"))


def test_programs_may_each_have_their_own_build(shop):
    for name, source in (("one", GIVES_7), ("two", GIVES_42)):
        part = shop.library(f"apps/{name}/libpart.so", source)
        shop.program(f"apps/{name}/run", part, source=USES_PART + "\n" + MAIN, runpath="$ORIGIN")

    assert_clean(shop.doctor("apps"))


def test_start_script_may_set_the_search_path(shop):
    part = shop.library("app/lib/libpart.so", GIVES_42)
    shop.program("app/bin/tool", part, source=USES_PART + "\n" + MAIN)
    script = shop.write("app/start", "#!/bin/sh\nLD_LIBRARY_PATH=app/lib exec app/bin/tool\n")
    script.chmod(0o755)

    assert shop.run(script).stdout == "42\n"
    assert_clean(shop.doctor("app"))


def test_weak_symbols_and_linker_scripts_are_no_faults(shop, host):
    source = "__attribute__((weak)) int part(void); int answer(void) { return part ? 0 : 42; }"
    library = shop.library("app/libuser.so.1", source)
    shop.write("app/libuser.so", "INPUT(libuser.so.1)\n")

    assert shop.run(host, library).stdout == "42\n"
    assert_clean(shop.doctor("app"))


def test_given_files_are_never_loaded_or_run(shop):
    marks = (
        '#include <stdio.h>\n__attribute__((constructor)) void mark(void) { fopen("ran", "w"); }\n'
    )
    site = shop.venv()
    for name in ("libmkl_rt.so.2", "libcuda.so.1"):
        shop.library(shop / "env/lib" / name, marks)
    shop.write(site / "torch/__init__.py", "open('ran', 'w')\nfrom . import _C")
    shop.extension(site / "torch/_C", marks + USES_PART)
    program = shop.program("run", source=marks + "int main(void) {}")

    run = shop.doctor("env", program, LD_LIBRARY_PATH=str(shop / "env/lib"))

    assert alarm(run)["rule"] == "library/symbol"
    assert not (shop / "ran").exists()


def test_tokens_and_subfolders_are_those_of_the_real_loader(shop):
    app = shop.program("app", shop.library("libuser.so", ALONE), runpath="$ORIGIN/$LIB/$PLATFORM")
    (shop / "libuser.so").rename(library := shop / "kept")
    tried = re.findall(r"trying file=(.*libuser.so)", shop.run(app, LD_DEBUG="libs").stderr)
    places = [Path(path) for path in tried if path.startswith(str(shop.folder))]

    assert alarm(shop.doctor("app"))
    for place in {places[0], places[len(places) // 2], places[-1]}:
        shop.write(place, library.read_bytes())
        assert shop.run(app).stdout == "42\n"
        assert_clean(shop.doctor("app"))
        place.unlink()
