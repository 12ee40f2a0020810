"""Batches on a GPU, by torch's CUDA semantics. Without a CUDA device these are skipped.

A race is made certain by holding one stream up with a long kernel. This file needs nothing from the other
tests, so `pytest --noconftest tests/loader/test_cuda.py` runs it without the test extra.
"""

import numpy as np
import pytest

import dosna_like as dn

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
two_devices = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second CUDA device")
STEPS, ROWS, WIDTH = 8, 4, 1 << 14


def hold_up():
    """Keep the current stream busy for about a tenth of a second."""
    torch.cuda._sleep(200_000_000)


def check(options, *, stream, before=lambda: None, each=lambda: None, pick=lambda batch: batch["data"]):
    """Copy every batch on `stream`, with no waiting of our own, and compare the copies with the data.

    Allocating memory and loading kernels can synchronise the device, which would hide a race. So the first
    rounds fill torch's caches, and each round has other values than those that it may find there.
    """
    for number in range(3):
        data = np.random.default_rng().random((STEPS * ROWS, WIDTH), "f4")
        found = torch.zeros(STEPS, ROWS * WIDTH, device=stream.device)
        torch.cuda.synchronize(stream.device)
        before()
        with torch.cuda.stream(stream):
            for step, batch in enumerate(dn.Loader(data, ROWS, **options)):
                each()
                found[step].copy_(pick(batch).reshape(-1))
        torch.cuda.synchronize(stream.device)
        np.testing.assert_array_equal(found.cpu().numpy().reshape(data.shape), data, f"in round {number}")


def streams(name):
    return torch.cuda.default_stream() if name == "default" else torch.cuda.Stream()


def test_a_loop_on_its_own_stream_while_the_default_stream_is_busy():
    check({"to": "cuda"}, stream=torch.cuda.Stream(), before=hold_up)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("name", ["default", "own"])
def test_the_loop_waits_for_a_slow_copy(monkeypatch, name, prefetch):
    move, used = torch.Tensor.to, []

    def slow(tensor, *args, **options):
        used.append(torch.cuda.current_stream())
        hold_up()
        return move(tensor, *args, **options)

    stream = streams(name)
    monkeypatch.setattr(torch.Tensor, "to", slow)
    check({"to": "cuda", "prefetch": prefetch}, stream=stream)
    assert used and torch.cuda.default_stream() not in used


@pytest.mark.parametrize("name", ["default", "own"])
def test_a_batchs_memory_is_not_reused_while_a_slow_loop_has_yet_to_read_it(name):
    check({"to": "cuda"}, stream=streams(name), each=hold_up)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_batches_from_workers():
    check({"to": "cuda", "workers": 2}, stream=torch.cuda.Stream(), each=hold_up)


def slowly_on_the_device(values):
    """A transform's result whose values come long after the call returns."""
    arrived = torch.from_numpy(values).cuda()
    hold_up()
    return arrived + 0


@pytest.mark.parametrize("to", [None, "cuda"])
def test_a_transform_that_returns_cuda_tensors(to):
    options = {"to": to, "transform": lambda batch: {"data": slowly_on_the_device(batch["data"])}}
    check(options, stream=torch.cuda.Stream())


def test_cuda_tensors_inside_a_transforms_containers():
    options = {"transform": lambda batch: {"views": [{"a": slowly_on_the_device(batch["data"])}]}}
    check(options, stream=torch.cuda.Stream(), pick=lambda batch: batch["views"][0]["a"])


def test_a_transforms_memory_is_not_reused_too_early():
    options = {"transform": lambda batch: {"data": torch.from_numpy(batch["data"]).cuda()}}
    check(options, stream=torch.cuda.Stream(), each=hold_up)


def test_a_transform_sees_what_the_default_stream_was_given_before():
    offset = torch.zeros((), device="cuda")

    def before():
        offset.fill_(1)
        hold_up()
        offset.zero_()

    def shifted(batch):
        return {"data": torch.from_numpy(batch["data"]).pin_memory().cuda(non_blocking=True) + offset}

    check({"to": "cuda", "transform": shifted}, stream=torch.cuda.default_stream(), before=before)


def test_a_ragged_column():
    def ragged(batch):
        return {"hits": dn.Ragged(batch["data"].reshape(-1), np.arange(ROWS + 1) * WIDTH)}

    def pick(batch):
        return batch["hits"].values * (batch["hits"].offsets[-1] == ROWS * WIDTH)

    check({"to": "cuda", "transform": ragged}, stream=torch.cuda.Stream(), before=hold_up, pick=pick)


def test_a_transforms_cuda_tensor_can_return_to_the_cpu():
    data = np.arange(8, dtype="f4")
    loader = dn.Loader(data, 2, to="cpu", transform=lambda batch: {"x": slowly_on_the_device(batch["data"])})
    assert np.concatenate([batch["x"].numpy() for batch in loader]).tolist() == data.tolist()


@two_devices
@pytest.mark.parametrize("to", [None, "cuda:1"])
def test_the_threads_work_on_the_loops_device(to):
    seen = set()

    def transform(batch):
        seen.add(torch.cuda.current_device())
        return {"data": slowly_on_the_device(batch["data"])}

    check({"to": to, "transform": transform}, stream=torch.cuda.Stream(1))
    assert seen == {1} and torch.cuda.current_device() == 0
