"""The walk over modules and the user's names, on a framework of plain objects."""

import sys

from firstfault.training import names
from firstfault.training.modules import Structure


class Weight:
    pass


class Block:
    def __init__(self, parts=None, **weights):
        self.parts, self.weights = parts or {}, weights


class Plain(Structure):
    Tensor, Module = Weight, Block

    def children(self, module):
        return module.parts

    def own_tensors(self, module):
        return {"parameter": module.weights, "buffer": {}}

    def wrapped_by(self, module):
        return module.parts.get("wrapped")


class Names(names.Names):
    STRUCTURE = Plain()


def test_shared_module_comes_once_but_its_weight_has_each_key():
    shared = Block(w=Weight())
    root = Block({"a": Block({"b": shared}), "c": shared})

    assert [path for path, _ in Plain().named_modules(root)] == ["", "a", "a.b"]
    assert list(Plain().named_tensors(root)) == ["a.b.w", "c.w"]


def test_module_that_holds_itself_is_walked_to_an_end():
    root = Block(w=Weight())
    root.parts["again"] = root

    assert list(Plain().named_tensors(root))[:2] == ["w", "again.w"]


def test_wrapper_lends_its_variable_and_adds_nothing_to_a_path():
    loose = Weight()
    net = Block({"wrapped": Block({"0": Block(w=Weight()), "head": Block(w=Weight())})})

    found = Names([sys._getframe()])

    labels = [found.label(weight) for weight in (*Plain().named_tensors(net).values(), loose)]
    assert labels == ["net.0.w", "head.w", "loose"]
    assert found.module(Block()) == "Block"
