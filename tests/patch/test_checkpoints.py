"""Moving a model, saving it and loading it."""

import copy
import pickle

import pytest
import torch
from support import assert_equal, reloaded, run_python
from torch import nn
from torchvision import tv_tensors

DTYPES = [torch.float32, torch.float16, torch.float64, torch.int64, torch.int16, torch.uint8, torch.bool]
formats = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "older"])


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.Linear(3, 3)))
    model.again = model.once = model[1][0].weight = model[0].weight
    return model


def is_tied(model):
    return model.again is model.once is model[1][0].weight is model[0].weight


def test_shared_parameters_stay_shared_there_and_back(patched):
    model, x = tied(), torch.randn(2, 3)
    weight = model[0].weight
    expected = torch.autograd.grad(model(x).sum(), weight)[0]
    for device in patched, torch.device("cpu"), patched:
        model.to(device).zero_grad()
        assert is_tied(model) and model[0].weight is weight and weight.device == device
        model(x.to(device)).sum().backward()
        torch.testing.assert_close(weight.grad.cpu(), expected)
    assert is_tied(model.half()) and is_tied(copy.deepcopy(model)) and is_tied(reloaded(model, weights_only=False))


def test_a_moved_parameter_keeps_its_optimizer_gradient_hooks_and_attributes(patched):
    model, seen = nn.Linear(3, 1), []
    optimizer = torch.optim.SGD([model.bias], 1)
    model.bias.no_decay = True
    model.bias.register_hook(lambda grad: grad * 2)
    model.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias.grad.item()))
    model.weight.requires_grad_(False)
    start, loss = model.bias.item(), model(torch.ones(3))
    loss.backward()
    model.to(patched)(torch.ones(3).to(patched)).backward()
    optimizer.step()
    assert seen == [2, 4] and model.bias.no_decay and not model.weight.requires_grad
    assert model.bias.item() == pytest.approx(start - 4)


@pytest.mark.parametrize(
    "make",
    [lambda: nn.LazyLinear(2), lambda: nn.GRU(3, 2), lambda: torch.jit.script(nn.Linear(3, 2))],
    ids=["lazy", "recurrent", "scripted"],
)
@pytest.mark.filterwarnings("ignore:Lazy modules")
def test_modules_that_keep_parameters_their_own_way_move(patched, make):
    model, x = make().to(patched), torch.randn(4, 3)
    found = model(x.to(patched))[0]
    torch.testing.assert_close(found.cpu(), model.cpu()(x)[0])


@formats
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tensors_come_back_bit_for_bit(patched, zipped, dtype):
    whole = (torch.randn(3, 5, dtype=torch.float64) * 2**40 if dtype.itemsize == 8 else torch.rand(3, 5) * 9).to(dtype)

    def parts(x):
        return [x, x.t(), x[1, 1:], x[2, 2], x[:0], x[:1].expand(2, 5), x.new_empty(0, 2)]

    for source in "cpu", patched:
        for place in patched, str(patched), "privateuseone", "cpu", None:
            found = reloaded(parts(whole.to(source)), zipped, map_location=place)
            for each, expected in zip(found, parts(whole), strict=True):
                assert each.device.type == torch.device(place or source).type
                assert each.stride() == expected.stride()
                assert_equal(each, expected)
            found[0].zero_()
            assert not found[2].cpu().any()  # they still share memory


@formats
def test_every_form_of_map_location(patched, zipped):
    here, there = "cpu", str(patched)
    for place, expected in [
        (None, [here, there]),
        ({there: here}, [here, here]),
        ({here: there}, [there, there]),
        ({here: there, there: here}, [there, here]),
        (lambda storage, _: storage, [here, here]),
        (lambda storage, _: storage.to(device=patched), [there, there]),
    ]:
        found = reloaded([torch.ones(3), torch.ones(3).to(patched)], zipped, map_location=place)
        assert [str(each.device) for each in found] == expected
        assert [each.tolist() for each in found] == [[1, 1, 1]] * 2


def test_a_file_from_an_adapter_that_is_gone_opens_on_the_cpu(patched, monkeypatch):
    monkeypatch.setattr("torch_directml.device_count", lambda: 0)
    assert reloaded(torch.ones(2).to(patched)).is_cpu


def test_what_cannot_be_loaded_is_named(patched):
    with pytest.raises(RuntimeError, match="there is no privateuseone:99"):
        reloaded(torch.ones(2), map_location="privateuseone:99", weights_only=False)
    with pytest.raises(NotImplementedError, match=r"DirectML has no torch\.bfloat16"):
        reloaded(torch.ones(2, dtype=torch.bfloat16), map_location=patched, weights_only=False)


def test_loading_mapped_and_in_inference_mode(patched, tmp_path):
    torch.save([(x := torch.rand(7).half()).to(patched), x], tmp_path / "x.pt")
    with torch.inference_mode():
        found = torch.load(tmp_path / "x.pt", patched, weights_only=True, mmap=True)
    assert_equal(torch.stack(reloaded(found)), torch.stack([x, x]))


def test_pickle_and_copy_keep_the_device_and_the_class(patched):
    image, weight = tv_tensors.Image(torch.rand(1, 2, 3)).to(patched), nn.Parameter(torch.rand(2).to(patched))
    for x in image, weight, weight.detach()[1:]:
        for found in pickle.loads(pickle.dumps(x)), copy.copy(x), copy.deepcopy(x):
            assert (type(found), found.device, found.requires_grad) == (type(x), patched, x.requires_grad)
            assert found.tolist() == x.tolist()


def test_a_file_opens_without_this_package_or_torch_directml(patched, tmp_path):
    torch.save((model := tied().to(patched)).state_dict(), tmp_path / "model.pt")
    code = """
        import sys, torch
        sys.modules.update(torch_directml=None, torch_dml_ops=None)
        state = torch.load(sys.argv[1], weights_only=True)
        assert state["0.weight"].data_ptr() == state["1.0.weight"].data_ptr()
        print(state["once"].tolist())
    """
    done = run_python(tmp_path / "model.pt", code=code)
    assert done.stdout.strip() == str(model.once.tolist()), done.stderr


@pytest.mark.slow
def test_a_file_that_torch_directml_saved_opens(patched, tmp_path):
    code = "import sys, torch, torch_directml; torch.save(torch.arange(3.0).to(torch_directml.device()), sys.argv[1])"
    assert run_python(tmp_path / "x.pt", code=code).returncode == 0
    for place in None, patched, str(patched), "cpu":
        found = torch.load(tmp_path / "x.pt", place, weights_only=False)
        assert (found.device, found.tolist()) == (torch.device(place or patched), [0, 1, 2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_safetensors(patched, tmp_path, dtype):
    pytest.importorskip("safetensors")  # Wine's Python lacks it
    from safetensors.torch import load_model, save_file, save_model

    saved, loaded = tied().to(patched, dtype), tied().to(patched, dtype)
    save_model(saved, tmp_path / "model")
    load_model(loaded, tmp_path / "model")
    torch.testing.assert_close(loaded.cpu().state_dict(), copy.deepcopy(saved).cpu().state_dict(), rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="share memory"):
        save_file(saved.state_dict(), tmp_path / "model")


@pytest.mark.slow
@pytest.mark.parametrize("safe", [True, False])
@pytest.mark.parametrize("is_tied", [True, False])
def test_save_pretrained(patched, tmp_path, safe, is_tied):
    from transformers import BertConfig, BertForMaskedLM, ViTConfig, ViTModel

    model = BertForMaskedLM(BertConfig(11, 8, 1, 2, 8)) if is_tied else ViTModel(ViTConfig(8, 1, 2, 8, image_size=16))
    model.to(patched).save_pretrained(tmp_path, safe_serialization=safe)
    loaded = type(model).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.cpu().state_dict(), rtol=0, atol=0)


def test_storages_answer_as_the_cpus_do(patched):
    def answers(device):
        x = torch.arange(7, dtype=torch.int16).to(device)
        storage, other = x[2:4].untyped_storage(), x.clone().untyped_storage()
        found = [storage.nbytes(), storage.device == x.device, storage.data_ptr() == other.data_ptr(), x.is_shared()]
        found += [x[3:].data_ptr() - storage.data_ptr(), x[:0].data_ptr(), storage.tolist(), storage.clone().tolist()]
        storage[0] = 9
        storage.byteswap(torch.int16)
        found += [x.new_empty(0).set_(storage).tolist(), x.new_empty(0).set_(storage, 1, (2, 2)).tolist()]
        storage.copy_(other.fill_(1))
        made = [torch.UntypedStorage(*args, device=device) for args in ([], [5], [[1, 2, 3]])] + [storage.new()]
        return [*found, x.tolist(), *map(len, made), made[2].cpu().tolist(), {each.device for each in made} == {device}]

    assert answers(patched) == answers(torch.device("cpu"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: x.untyped_storage().resize_(0), "cannot be resized"),
        (lambda x: x.untyped_storage()[1:], "cannot be sliced"),
        (lambda x: x.untyped_storage().copy_(torch.UntypedStorage(3)), "16 bytes cannot take a copy of 3"),
        (lambda x: x.set_(x.untyped_storage(), 2, [3]), "out of bounds"),
        (lambda x: torch.empty(0).set_(x.untyped_storage()), "different device"),
        (lambda x: torch.vmap(lambda row: row.untyped_storage())(x), "Cannot access storage"),
        (lambda x: torch.func.grad(lambda row: row.data_ptr())(x), "Cannot access data pointer"),
    ],
)
def test_what_a_storage_cannot_do_is_named(patched, call, message):
    with pytest.raises(RuntimeError, match=message):
        call(torch.ones(4).to(patched))
