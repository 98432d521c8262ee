import json
import random
import shlex
import string
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.harness import PROGRAMS, ROOT

from firstfault.launch.redaction import redact, redact_command

NAMED = [
    "--token {}",
    "--hub_token={}",
    "--wandbKey {}",
    "--passphrase {}",
    "--db-password {} --lr 3",
    "+wandb.key={}",
    "db={{user:me,password:{}}}",
    "--opts WANDB.API_KEY {}",
    "HF_TOKEN={} python train.py",
    "--env=API_KEY={}",
    "-p {}x",
    "-u me:{}",
    "--header 'X-Api-Key: {}'",
    "-H 'Authorization: Bearer {}'",
    "-H 'Cookie: id={}'",
    """--config '{{"lr": 0.1, "hub": {{"token": "{}"}}}}'""",
    """--config '{{"credentials": {{"mine": "{}"}}}}'""",
    "--url=postgres://me:{}@localhost/data",
    "--url postgres://me:a/b#{}@localhost/data",
    "--db me:{}@localhost",
    "--data https://example.org/a.bin?code={}",
]
UNNAMED = [
    "{}",
    "--x {}",
    "--x={}",
    "-x{}",
    "a.b=[1,{}]",
    """'{{"x": "{}"}}'""",
    "https://example.org/hooks/{}/send",
]
IN_CODE = [
    'password = "{}"',
    "db_password: str = '{}'",
    'cfg = {{"api_key": "{}"}}',
    'os.environ["HF_TOKEN"] = "{}"',
    'os.environ.setdefault("WANDB_API_KEY", "{}")',
    'add_argument("--token", default="{}")',
    'get(url, auth=("me", "{}"))',
    'get(url, headers={{"Authorization": "Bearer {}"}})',
    'load("s3://me:{}@bucket/data")',
    'connect("host=db password={}")',
    'os.system("upload --token {}")',
]
ALPHABETS = ["0123456789abcdef", string.ascii_letters + string.digits + "-_", string.ascii_letters]
plain_secrets = st.sampled_from(["swordfish", "90210517", "hunter2", "correct-horse"])


def random_keys():
    """From a seed, since Hypothesis would shrink any drawn text to a plain number."""
    for seed in range(60):
        draw = random.Random(seed)
        yield "".join(draw.choices(ALPHABETS[seed % 3], k=draw.randrange(24, 64)))
        yield str(uuid.UUID(int=draw.getrandbits(128)))


keys = st.sampled_from(list(random_keys()))


def shared(words):
    """The command, and an exception that quotes it."""
    data = {"command": redact_command(words), "message": f"Command {words} failed"}
    return json.dumps(redact(data, words))


def in_every_shell(text):
    inner = f"cd /data && python train.py {text} | tee log"
    return [["train.py", *shlex.split(text)], ["sh", "-c", inner]]


def shows_part_of(secret, text):
    return any(secret[start : start + 7] in text for start in range(len(secret) - 6))


@pytest.mark.parametrize("spelling", NAMED)
@given(secret=plain_secrets)
def test_secret_behind_a_name_is_hidden_however_plain(spelling, secret):
    for words in in_every_shell(spelling.format(secret)):
        assert secret not in shared(words)


@given(st.sampled_from(NAMED + UNNAMED), keys)
def test_key_is_hidden_wherever_it_stands(spelling, key):
    for words in in_every_shell(spelling.format(key)):
        assert not shows_part_of(key, shared(words))


@pytest.mark.parametrize(
    "command",
    [
        "train.py --lr 0.003 --model FacebookAI/roberta-base --out runs/exp_3",
        "train.py --max-tokens 512 --key-dim=64 --pad_token [PAD] --label_key y --pin-memory",
        "train.py --use_auth_token True --token-file /etc/hub.txt --task token-classification",
        "train.py --use-auth-token --seed 1234567890 --eps 1e-12 --wd 0.00031622776601683794",
        "-m app model=resnet50 +trainer.devices=[0,1] lr=1e-3,3e-4 'dir=${now:%Y-%m-%d}'",
        "torchrun --nproc_per_node=8 --rdzv_endpoint=10.0.0.12:29500 -m cuda:0 'data/*.jsonl'",
        "x mistralai/Mixtral-8x7B-Instruct-v0.1 facebook/wav2vec2-base-960h BertForMaskedLM",
        "x s3://bucket/imagenet/train-00001-of-01024.tar https://example.org/a/b.zip 224x224",
        "sh -c 'OMP_NUM_THREADS=4 python -u train.py --epochs 3 2>&1 | tee log.txt'",
        """x --config '{"lr": 0.1, "betas": [0.9, 0.999]}' --prompt 'Hello, world!' 模型""",
    ],
)
def test_ordinary_command_stays_whole(command):
    words = shlex.split(command)

    assert json.loads(shared(words))["command"] == words


def test_argument_that_is_too_long_to_search_is_hidden():
    assert redact_command(["--data", "token=" * 20_000]) == ["--data", "<hidden>"]


def test_file_that_exists_keeps_its_odd_name(tmp_path):
    (path := tmp_path / "3f9a1c2b7e4d5a6b").touch()

    assert redact_command([f"--resume={path}"]) == [f"--resume={path}"]
    assert redact_command(["/data/3f9a1c2b7e4d5a6b/model.pt"]) == ["/data/<hidden>/model.pt"]


@given(
    st.tuples(st.sampled_from(IN_CODE), plain_secrets | keys)
    | st.tuples(st.sampled_from(['login("{}")', "f(key='{}')", "f()  # was {}"]), keys),
    st.booleans(),
)
def test_line_loses_its_secret_and_keeps_its_mark(planted, is_first):
    (spelling, secret), marked = planted, "torch.log(x)"
    code = spelling.format(secret)
    line = f"{code}; y = {marked}" if is_first else f"y = {marked}; {code}"
    start = line.index(marked)
    finding = {
        "location": {"source": line, "column": start, "end_column": start + len(marked)},
        "label": f"`{code}`",
        "fix": {"text": f"Write:\n    {line}", "edits": [{"lines": [line]}]},
    }

    hidden = redact(finding, [])

    at = hidden["location"]
    assert at["source"][at["column"] : at["end_column"]] == marked
    assert not shows_part_of(secret, json.dumps(hidden))
    assert "keep what your line has" in hidden["fix"]["text"]
    assert redact(hidden, []) == hidden


def test_ordinary_lines_stay_whole():
    lines = [
        'scores = torch.einsum("bhqd,bhkd->bhqk", query, key)',
        'x = batch.pop(key="attention_mask"); token = "<|endoftext|>"; pad_token = "[PAD]"',
        'chars = "abcdefghijklmnopqrstuvwxyz0123456789"; secret_dim = 1024',
        'login(token=os.environ["HF_TOKEN"], password=args.password)',
        'print(f"{step:>6d} loss={loss:.4f} key={key}", {"key": "value"})',
    ]
    for file in [*PROGRAMS.rglob("*.py"), *(ROOT / "examples").glob("*.py")]:
        lines += file.read_text().splitlines()

    assert [line for line in lines if redact({"source": line}, [])["source"] != line] == []


def test_exception_keeps_its_sense_and_loses_what_the_environment_holds(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "gradient")
    monkeypatch.setenv("DATABASE", "postgres://me:two-words@host/db")
    shapes = "mat1 and mat2 shapes cannot be multiplied (128x4096 and 768x10)"
    data = {"title": "gradient explodes", "message": f"{shapes}: gradient, two-words"}

    assert redact(data, []) == {**data, "message": f"{shapes}: <hidden>, <hidden>"}


@given(st.lists(st.text(alphabet="a1-=:'\"\\ {}(#/@?.\n", max_size=8) | st.just("token")))
def test_any_text_can_be_redacted(pieces):
    text = "".join(pieces)

    assert len(redact_command(pieces)) == len(pieces)
    assert set(redact({"message": text, "source": text}, [text])) == {"message", "source"}
