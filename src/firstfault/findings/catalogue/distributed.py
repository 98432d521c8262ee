"""Faults among the ranks of one job."""

from firstfault.findings.catalogue.rule import Needs, Rule

RULES = (
    Rule(
        id="distributed/drift",
        needs=Needs.RANKS,
        summary="replicas whose weights part",
        details=(
            "After every update, each rank notes the norm of each parameter. The finding gives "
            "the first step and parameter at which ranks differ, and what was seen there: a call "
            "that bypasses the wrapper, `no_sync` up to the update, a parameter outside the "
            "wrapper, weights loaded on one rank, a cast after the wrapping, another learning "
            "rate, or a skipped step."
        ),
        faulty="loss = criterion(model.module(x), y)",
        fixed="loss = criterion(model(x), y)",
        limits=(
            "Local SGD parts its replicas on purpose, so a program that sends tensors as large as "
            "its parameters itself is passed over, and the verdict waits for 1,024 updates or the "
            "end of the run. Past step 512 the first step may be a range. Buffers and sharded "
            "parameters are not compared."
        ),
        unseen="no two ranks at hand made updates under DistributedDataParallel",
    ),
    Rule(
        id="distributed/same-data",
        needs=Needs.RANKS,
        summary="ranks that train on identical batches",
        details=(
            "In the first eight updates, ranks that average their gradients compare what their "
            "models are given, and their losses. Tensor and pipeline parallel ranks are meant to "
            "share a batch, and are not compared."
        ),
        faulty="loader = DataLoader(dataset, batch_size=32, shuffle=True)",
        fixed="loader = DataLoader(dataset, batch_size=32, sampler=DistributedSampler(dataset))",
        limits=(
            "Ranks that each go through the whole data set in an order of their own, or that "
            "augment the same samples differently inside the data set, are not found."
        ),
        unseen="no two data-parallel ranks at hand made three updates",
    ),
    Rule(
        id="distributed/same-shuffle",
        needs=Needs.AUDIT,
        summary="a distributed sampler that shuffles every epoch into the same order",
        details=(
            "A `DistributedSampler` seeds its shuffle from the epoch that it was last told. This "
            "is the form that `misuse/random-stream` takes among several ranks, and silencing that "
            "rule silences this one too."
        ),
        faulty="for epoch in range(10):\n    train(loader)",
        fixed="for epoch in range(10):\n    sampler.set_epoch(epoch)\n    train(loader)",
        limits="The first 16 samples of the first four epochs are compared.",
        unseen="no rank trained from a loader",
        form_of="misuse/random-stream",
    ),
    Rule(
        id="distributed/stuck",
        needs=Needs.RANKS,
        summary="ranks that wait in different collectives, or for a rank that never comes",
        details=(
            "Each rank's latest collectives are kept where the launcher can read them. When two "
            "ranks have entered different ones at the same position, and nothing has moved for ten "
            "seconds or the job has failed, the finding gives each rank's line. The job is not "
            "ended. A rank that finished early, or never came before a timeout, is named too."
        ),
        faulty="if rank == 0:\n    dist.all_reduce(loss)",
        fixed="dist.all_reduce(loss)",
        limits=(
            "Collectives that compiled code or a DTensor starts are not noted, nor any after "
            "`Join`. Two calls of one kind and size pair without a hang, and are not found."
        ),
        unseen="not every rank of a job is at hand",
    ),
    Rule(
        id="distributed/lost-rank",
        needs=Needs.RANKS,
        summary="a rank that raised, exited or vanished while the others went on",
        details=(
            "The others then fail with a closed connection or a timeout, and their tracebacks bury "
            "the first. The finding names the rank that went first, with its line. A rank that a "
            "signal killed gets a `crash` finding instead, with its number."
        ),
        limits="A node that holds only waiting ranks gives a note; merge the nodes' folders.",
        unseen="not every rank of a job is at hand",
    ),
)
