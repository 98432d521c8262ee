"""What is parsed by hand agrees with a peer, and survives any input."""

import contextlib
import re
from pathlib import Path

import pytest
from elftools.elf.elffile import ELFFile
from hypothesis import given, settings
from hypothesis import strategies as st
from support.workshop import GIVES_42, USES_PART, Workshop, tool

from firstfault.doctor import host as hosts
from firstfault.doctor import trace
from firstfault.doctor.archives import Unpacker
from firstfault.doctor.elf import BadElf, Elf
from firstfault.doctor.scan import Scanner
from firstfault.doctor.subjects import Gatherer
from firstfault.doctor.symptoms import recognise
from firstfault.launch.doctor import examiner_here
from firstfault.native import cpuid, instructions
from firstfault.native.mappings import mapped_files
from firstfault.rules.library import judge_libraries

# Each is a place, as a share of the length, and what to write there.
DAMAGE = st.lists(st.tuples(st.floats(0, 1), st.binary(min_size=1, max_size=8)), max_size=6)


def damaged(data, damage):
    data = bytearray(data)
    for share, patch in damage:
        at = int(share * (len(data) - len(patch)))
        data[at : at + len(patch)] = patch
    return bytes(data)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    shop = Workshop(tmp_path_factory.mktemp("built"))
    script = shop.write("map", "V1 { global: part; answer; };")
    # Without padding, nearly every byte belongs to a table.
    flags = [f"-Wl,--version-script={script}", "-Wl,-z,noseparate-code,-z,norelro", "-s"]
    part = shop.library("libpart.so", GIVES_42, *flags)
    shop.library("libuser.so", USES_PART, part, *flags, runpath="$ORIGIN")
    return shop


def test_reader_agrees_with_pyelftools(built):
    libc = next(path for path in mapped_files() if "/libc.so" in path)
    for path in (libc, str(built / "libuser.so")):
        with open(path, "rb") as file:
            peer = ELFFile(file)
            symbols = list(peer.get_section_by_name(".dynsym").iter_symbols())
            needed = [
                tag.needed for tag in peer.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")
            ]
        undefined = [s for s in symbols if s["st_shndx"] == "SHN_UNDEF"]

        elf = Elf(path)

        assert elf.needed == needed
        assert {name.decode() for name, _ in elf.imports} == {
            s.name for s in undefined if s["st_info"]["bind"] == "STB_GLOBAL"
        }
        assert set(map(bytes.decode, elf.exported_names)) == {
            s.name for s in symbols if s["st_shndx"] != "SHN_UNDEF"
        }


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_symbols_are_read_without_section_headers(shop, style):
    whole = shop.library("libuser.so", USES_PART + "int a, b, c;", f"-Wl,--hash-style={style}")
    data = whole.read_bytes()

    bare = Elf(
        str(shop.write("libbare.so", data[:40] + bytes(8) + data[48:60] + bytes(4) + data[64:]))
    )

    assert bare.imports == Elf(str(whole)).imports == [(b"part", None)]
    assert set(bare.exported_names) == {b"answer", b"a", b"b", b"c"}


def test_cache_agrees_with_ldconfig(shop):
    listed = re.findall(r"\t(\S+) \(.*\) => (.*)", shop.run(tool("/sbin/ldconfig"), "-p").stdout)

    cache = hosts.parse_cache(Path(hosts.CACHE).read_bytes())

    assert sorted((name, path) for name in cache for path in cache[name]) == sorted(listed)


@settings(max_examples=300)
@given(damage=DAMAGE, kept=st.one_of(st.just(1), st.floats(0, 1)))
def test_damaged_library_is_judged_or_called_corrupt(built, damage, kept):
    data = damaged((built / "libuser.so").read_bytes(), damage)
    path = built.write("libfuzz.so", data[: int(kept * len(data))])
    gatherer = Gatherer(str(built / "scratch"))
    gatherer.add_file(str(path))

    scan = Scanner(gatherer, examiner_here(1, may_run=False).searcher()).run()
    rules = [finding.rule for finding in judge_libraries(scan.sightings)]

    with contextlib.suppress(BadElf):
        Elf(str(path))
        return
    assert rules == ["library/corrupt"]


@given(damage=DAMAGE)
def test_damaged_archive_gives_its_file_intact_or_not_at_all(built, damage):
    content = (built / "libpart.so").read_bytes()
    data = damaged(built.archive("whole.jar", {"a/libpart.so": content}).read_bytes(), damage)
    unpacker = Unpacker(str(built / "scratch"), on_corrupt=lambda label, problem: None)

    unpacked = list(unpacker.unpack(str(built.write("fuzz.jar", data)), "fuzz.jar"))

    files = [Path(file) for archive in unpacked for file in archive.files]
    assert all(
        file.is_relative_to(built / "scratch") and file.read_bytes() == content for file in files
    )


@given(damage=DAMAGE, kept=st.integers(8, 4000))
def test_damaged_cache_gives_only_names_with_paths(damage, kept):
    cache = hosts.parse_cache(damaged(Path(hosts.CACHE).read_bytes()[:kept], damage))

    assert all(name and all(paths) for name, paths in cache.items())


@pytest.fixture(scope="module")
def log(built, host):
    return built.run(
        host, built / "libuser.so", "libabsent.so", LD_DEBUG="files,libs"
    ).stderr.splitlines()


def test_trace_tells_loaded_from_unmet(log):
    (image,) = trace.parse(log)

    assert [Path(r.path).name for r in image.loaded][-2:] == ["libuser.so", "libpart.so"]
    assert [request.name for request in image.unmet] == ["libabsent.so"]


def test_repeated_request_keeps_its_own_outcome(log):
    asked = next(line for line in log if "libuser.so" in line and "dynamically loaded" in line)

    (image,) = trace.parse([asked, *log[log.index(asked) :]])

    first, second = image.requests[:2]
    assert (first in image.loaded, second in image.loaded) == (False, True)


@given(data=st.data())
def test_any_part_of_a_trace_parses(log, data):
    lines = data.draw(st.lists(st.sampled_from(log), max_size=40))

    images = trace.parse(lines)

    asked = [line for line in lines if re.search(r";  (needed|dynamically loaded) by ", line)]
    assert sum(len(image.requests) for image in images) == len(asked)
    for image in images:
        assert not any(request in image.unmet for request in image.loaded)
        assert all(request.root in [None, *image.requests] for request in image.requests)


PIECES = ["MKL ", "error ", "-1140", ": ", "\n", "/a b", "CUDA ", "(", "9" * 30, "{", "\0"]
PIECES += [": undefined symbol: ", ": cannot open shared object file", "cudnn ", "7"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=5), max_size=20))
def test_any_text_gives_only_whole_symptoms(pieces):
    assert all(symptom.title and symptom.meaning for symptom in recognise("".join(pieces)))


@given(snapshot=st.binary(min_size=148, max_size=148), code=st.binary(min_size=1, max_size=15))
def test_any_cpu_and_any_instruction_decode(snapshot, code):
    cpu = cpuid.decode(snapshot)
    instruction = instructions.decode(code, cpu)

    assert cpu.features <= cpuid.KNOWN and not cpu.features & cpu.not_enabled
    assert instruction is None or not cpu.features & set(instruction.absent or ())
