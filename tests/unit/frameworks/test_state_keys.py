"""Renamings of a checkpoint's keys: the expression that is offered gives what was tested."""

from hypothesis import given
from hypothesis import strategies as st

from firstfault.frameworks.torch.diagnose.loading import state_keys

PATHS = st.lists(st.sampled_from(["body", "head", "0", "1", "model"]), min_size=1, max_size=3)
KEYS = st.tuples(PATHS, st.sampled_from(["weight", "bias"])).map(lambda k: ".".join([*k[0], k[1]]))
MODELS = st.dictionaries(KEYS, st.tuples(st.integers(1, 3)), min_size=1, max_size=6)
PREFIXES = st.sampled_from(["module.", "_orig_mod.", "module._orig_mod.", "net.encoder."])


class Model:
    def __init__(self, state):
        self.state_dict = lambda: state


def evaluated(renaming, saved, own):
    return eval(renaming.template, {"STATE": saved, "MODEL": Model(own)})


@given(MODELS, PREFIXES, st.booleans())
def test_a_prefix_on_either_side_is_undone(plain, prefix, is_saved):
    wrapped = {prefix + key: shape for key, shape in plain.items()}
    saved, own = (wrapped, plain) if is_saved else (plain, wrapped)

    renaming = state_keys.renaming(saved, own)

    assert evaluated(renaming, saved, own) == own
    assert renaming.prefixes == ((prefix, "") if is_saved else ("", prefix))


@given(MODELS, MODELS)
def test_any_renaming_is_judged_by_what_its_expression_gives(saved, own):
    renaming = state_keys.renaming(saved, own)

    assert renaming is None or evaluated(renaming, saved, own) == renaming.state
