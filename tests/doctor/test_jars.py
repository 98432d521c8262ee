"""JARs, checked against real Java, and archives of every state of repair."""

import pytest
from support.workshop import (
    ALONE,
    GIVES_7,
    GIVES_42,
    Workshop,
    alarm,
    assert_clean,
    for_other_machine,
    tool,
)

from firstfault.doctor import archives

JNI = "int part(void); int Java_Main_answer(void *env, void *type) { return part(); }"
# As native JARs do: unpack each library to a temporary file, load it, and leave nothing behind.
MAIN = """
    import java.nio.file.*;
    public class Main {
        static native int answer();
        public static void main(String[] names) throws Exception {
            Path folder = Files.createTempDirectory(Path.of("."), "natives").toAbsolutePath();
            for (String name : names) {
                Path file = folder.resolve(name);
                Files.copy(Main.class.getResourceAsStream("/linux/" + name), file);
                try { System.load(file.toString()); } finally { Files.delete(file); }
            }
            System.out.println(answer());
        }
    }
"""


@pytest.fixture(scope="module")
def main_class(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("java"))
    assert shop.run(tool("javac"), shop.write("Main.java", MAIN)).status == 0
    return shop / "Main.class"


def two_jars(shop, main_class, wanted):
    """Returns the command that runs them."""
    shipped = shop.library("libmkl_rt.so.2", GIVES_42)
    jni = shop.library("libbindings.so", JNI, shop.library(f"build/{wanted}", GIVES_7))
    shop.archive("mkl.jar", {"linux/libmkl_rt.so.2": shipped})
    shop.archive("bindings.jar", {"linux/libbindings.so": jni, "Main.class": main_class})
    return [
        tool("java"),
        "-Xshare:auto",
        "-cp",
        "mkl.jar:bindings.jar",
        "Main",
        shipped.name,
        jni.name,
    ]


def test_near_miss_across_two_jars(shop, main_class):
    java = two_jars(shop, main_class, "libmkl_rt.so")

    from_jars, traced = alarm(shop.doctor("mkl.jar", "bindings.jar")), shop.doctor("--", *java)

    assert "UnsatisfiedLinkError" in traced.stderr
    assert "libmkl_rt.so: cannot open shared object file" in traced.stderr
    for finding in (from_jars, alarm(traced)):
        assert finding["rule"] == "library/soname"
        assert "bindings.jar!/linux/libbindings.so needs libmkl_rt.so." in finding["cause"]
        assert "mkl.jar!/linux/libmkl_rt.so.2" in finding["cause"]


def test_system_copy_hides_the_near_miss(shop, main_class):
    java = two_jars(shop, main_class, "libmkl_rt.so")
    system = {"LD_LIBRARY_PATH": str(shop / "build")}

    from_jars = alarm(shop.doctor("mkl.jar", "bindings.jar", **system))
    traced = shop.doctor("--", *java, **system)

    assert traced.stdout == "7\n"  # Not the JAR's 42.
    for finding in (from_jars, alarm(traced)):
        assert finding["rule"] == "library/shadowed"
        assert "changing its version changes nothing" in finding["cause"]


def test_even_an_identical_system_copy_hides_it(shop, main_class):
    two_jars(shop, main_class, "libmkl_rt.so")
    shop.write("system/libmkl_rt.so", (shop / "libmkl_rt.so.2").read_bytes())

    run = shop.doctor("mkl.jar", "bindings.jar", LD_LIBRARY_PATH=str(shop / "system"))

    assert alarm(run)["rule"] == "library/shadowed"


def test_matching_jars_are_clean_even_beside_a_system_copy(shop, main_class):
    java = two_jars(shop, main_class, "libmkl_rt.so.2")
    system = {"LD_LIBRARY_PATH": str(shop / "build")}

    traced = shop.doctor("--", *java, **system)

    assert traced.stdout == "42\n"
    assert_clean(traced)
    assert_clean(shop.doctor("mkl.jar", "bindings.jar", **system))
    assert alarm(shop.doctor("bindings.jar", "mkl.jar"))["rule"] == "library/unreachable"


def test_jar_may_hold_builds_for_other_systems(shop):
    ours = shop.library("libjni.so", GIVES_42 + JNI)
    theirs = for_other_machine(shop.library("other/libjni.so", GIVES_42 + JNI))
    bsd = shop.library("bsd/libjni.so", JNI, shop.library("libc.so.7", GIVES_42))
    aix = b"\x01\xf7" + bytes(100)
    builds = {f"{n}/libjni.so": build for n, build in enumerate([ours, theirs, bsd, aix])}
    shop.archive("all.jar", builds)
    shop.archive("theirs.jar", {"b/libjni.so": theirs})

    assert_clean(shop.doctor("all.jar"))
    assert alarm(shop.doctor("theirs.jar"))["rule"] == "library/architecture"


def test_dependency_for_another_machine_in_another_jar_is_one_finding(shop):
    part = shop.library("libpart.so", GIVES_42)
    shop.archive("bindings.jar", {"libjni.so": shop.library("libjni.so", JNI, part)})
    shop.archive("part.jar", {"libpart.so": for_other_machine(part)})

    assert alarm(shop.doctor("part.jar", "bindings.jar"))["rule"] == "library/architecture"


def test_damage_is_reported_and_the_rest_is_examined(shop):
    jni = shop.library("libjni.so", JNI, shop.library("libgone.so", GIVES_42))
    inner = shop.archive("inner.jar", {"libjni.so": jni, "libcut.so": jni.read_bytes()[:3000]})
    shop.archive("lib/app.jar", {"BOOT-INF/lib/inner.jar": inner})
    shop.write("lib/cut.jar", inner.read_bytes()[:200])

    run = shop.doctor("lib")

    assert {(f["rule"], f["evidence"]["file"]) for f in run.alarms} == {
        ("library/corrupt", "lib/cut.jar"),
        ("library/corrupt", "lib/app.jar!/BOOT-INF/lib/inner.jar!/libcut.so"),
        ("library/missing", "lib/app.jar!/BOOT-INF/lib/inner.jar!/libjni.so"),
    }


def test_nesting_has_a_limit_that_is_stated(shop):
    archive = shop.archive("0.jar", {"libuser.so": shop.library("libuser.so", ALONE)})
    for depth in range(archives.DEEPEST):
        archive = shop.archive(f"{depth + 1}.jar", {archive.name: archive})

    run = shop.doctor(archive)

    assert (run.status, run.report["outcome"]["complete"]) == (2, False)
    assert "0.jar, nested over 3 archives deep" in run.stdout


def test_unpacking_stays_in_its_folder_and_within_its_budget(shop, monkeypatch):
    monkeypatch.setattr(archives, "MOST_BYTES", 1000)
    members = {"../../libout.so": "x", "libhuge.so": bytes(2000), "libsmall.so": "x"}
    unpacker = archives.Unpacker(str(shop / "scratch"), on_corrupt=pytest.fail)

    (unpacked,) = unpacker.unpack(str(shop.archive("a.jar", members)), "a.jar")

    assert list(unpacked.files.values()) == ["a.jar!/libsmall.so"]
    assert [path.name for path in shop.folder.rglob("*.so")] == ["libsmall.so"]
    assert len(unpacker.gaps) == 2
