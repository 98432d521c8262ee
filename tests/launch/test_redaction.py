import pytest
from hypothesis import given
from hypothesis import strategies as st

from firstfault.launch.redaction import redact, redact_command


@pytest.mark.parametrize(
    "spelling",
    [
        "--token {}",
        "--hub_token={}",
        "--api-key {}",
        "wandb.key={}",
        "--db-password {}",
        "--url=postgres://me:{}@localhost/data",
    ],
)
@given(secret=st.from_regex(r"[A-Z0-9]{8,20}", fullmatch=True))
def test_secret_on_the_command_line_is_hidden(spelling, secret):
    words = ["train.py", *spelling.format(secret).split()]

    assert secret not in json_of(words)
    assert secret not in json_of(["sh", "-c", " ".join(words)])


def json_of(command):
    return str(redact({"command": redact_command(command)}, command))


def test_settings_that_only_sound_secret_are_kept():
    command = ["train.py", "--max-tokens", "512", "--key-dim=64", "--pad_token", "[PAD]"]

    assert redact_command(command) == command
