"""Each kind of doomed model is refused at the first attempt, by name, before its weights move."""

import json
import os

import pytest
import torch
from tokenizers import Tokenizer

from modelyard.broker.buckets.bucket import SINGLE_ROW
from modelyard.domain.engines.sizing import GIB, Device, Hardware
from tests.support.buckets import Buckets
from tests.support.models import TINY, edit_json, load_weights, save_weights, tiny_llama, tiny_model

SHARD = "model-00002-of-00003.safetensors"
INDEX = "model.safetensors.index.json"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def remove(*patterns):
    return lambda folder: [file.unlink() for pattern in patterns for file in folder.glob(pattern)]


def write(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def edit(name="config.json", **changes):
    return lambda folder: edit_json(folder / name, **changes)


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def index(**entries):
    return lambda f: edit_json(f / INDEX, weight_map=json.loads((f / INDEX).read_text())["weight_map"] | entries)


def tensors(change):
    return lambda folder: save_weights(folder, change(load_weights(folder)))


def without(name):
    return tensors(lambda weights: {key: value for key, value in weights.items() if key != name})


def more_tokens(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([f"<new{number}>" for number in range(513 - tokenizer.get_vocab_size())])
    tokenizer.save(str(folder / "tokenizer.json"))


def as_bin(change=lambda content: content, **options):
    def convert(folder):
        torch.save(load_weights(folder), folder / "pytorch_model.bin", **options)
        remove("model*")(folder)
        rewrite("pytorch_model.bin", change)(folder)

    return convert


REMOTE = {"AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
DOOMED = {
    "no config": ([remove("config.json")], "no_config", "config.json"),
    "no weights": ([remove("model*")], "no_weights", "model.safetensors"),
    "GGUF only": ([remove("model*", "config.json"), write("q4.gguf", b"GGUF")], "gguf_only", "q4.gguf"),
    "broken config": ([write("config.json", b'{"a": 1,}')], "invalid_file", "config.json is not JSON"),
    "deep config": ([write("config.json", b'{"a":' * 70 + b"1" + b"}" * 70)], "invalid_file", "nested"),
    "huge config": ([write("config.json", b" " * 2**25)], "file_too_large", "config.json"),
    "ill-typed config": ([edit(hidden_size="wide")], "invalid_config", "hidden_size"),
    "endless config": ([edit(num_hidden_layers=10**9)], "invalid_config", "num_hidden_layers"),
    "unknown type": ([edit(model_type="llama9")], "unsupported_architecture", "llama9"),
    "no head": ([edit(architectures=["LlamaModel"])], "unsupported_architecture", "LlamaModel"),
    "remote code": ([edit(architectures=["OwnForCausalLM"], auto_map=REMOTE)], "needs_remote_code", "auto_map"),
    "no tokenizer": ([remove("tokenizer.json")], "no_tokenizer", "tokenizer.json"),
    "cut tokenizer": ([rewrite("tokenizer.json", lambda data: data[:999])], "invalid_tokenizer", "tokenizer.json"),
    "tokenizer pointer": ([write("tokenizer.json", POINTER)], "lfs_pointer", "tokenizer.json"),
    "not SentencePiece": (
        [remove("tokenizer.json"), write("tokenizer.model", b"\x01junk")],
        "invalid_tokenizer",
        "tokenizer.model",
    ),
    "remote tokenizer": (
        [
            remove("tokenizer.json"),
            write("tokenizer.model", b"\x01junk"),
            edit("tokenizer_config.json", tokenizer_class="Own", auto_map={"AutoTokenizer": ["own.Own", None]}),
        ],
        "needs_remote_code",
        "tokenizer_config.json",
    ),
    "too many tokens": ([more_tokens], "token_ids_out_of_range", "the id 512"),
    "absent shard": ([remove(SHARD)], "shard_missing", SHARD),
    "absent shard, no index": ([remove(SHARD, INDEX)], "shard_missing", "where 3 should"),
    "absent tensor": ([index(ghost=SHARD)], "tensor_missing", "ghost"),
    "half a character": ([index(**{"\ud800": SHARD})], "tensor_missing", "\\ud800"),
    "index leaves": ([index(ghost="../other/model.safetensors")], "unsafe_file_name", "../other"),
    "index is absolute": ([index(ghost="/model.safetensors")], "unsafe_file_name", "/model.safetensors"),
    "shard pointer": ([write(SHARD, POINTER)], "lfs_pointer", SHARD),
    "short shard": ([rewrite(SHARD, lambda data: data[:-1])], "shard_truncated", SHARD),
    "empty shard": ([write(SHARD, b"")], "shard_truncated", SHARD),
    "web page": ([write(SHARD, b"<!DOCTYPE html><title>404</title><p>Not found")], "invalid_weights", SHARD),
    "lying header": ([rewrite(SHARD, lambda data: data.replace(b'"BF16"', b'"F32" ', 1))], "invalid_weights", SHARD),
    "short bin": ([as_bin(lambda data: data[:-5000])], "shard_truncated", "pytorch_model.bin"),
    "short old bin": (
        [as_bin(lambda data: data[:-1], _use_new_zipfile_serialization=False)],
        "shard_truncated",
        "pytorch_model.bin",
    ),
    "other width": ([edit(intermediate_size=512)], "shape_mismatch", "mlp."),
    "other vocabulary": ([edit(vocab_size=600)], "shape_mismatch", "[600, 128]"),
    "more layers": ([edit(num_hidden_layers=3)], "tensor_missing", "model.layers.2."),
    "fewer layers": ([edit(num_hidden_layers=1)], "shape_mismatch", "model.layers.1."),
    "unasked bias": (
        [tensors(lambda weights: weights | {"model.layers.0.self_attn.q_proj.bias": torch.ones(128)})],
        "shape_mismatch",
        "q_proj.bias",
    ),
    "no lm_head": ([without("lm_head.weight")], "tensor_missing", "lm_head.weight"),
    "undeclared fp8": (
        [tensors(lambda weights: {name: value.to(torch.float8_e4m3fn) for name, value in weights.items()})],
        "shape_mismatch",
        "quantization_config",
    ),
    "foreign quantization": ([edit(quantization={"bits": 4})], "unsupported_quantization", "mlx"),
}


def assert_weights_stayed(hub, folder):
    weights = sum(file.stat().st_size for file in folder.iterdir() if file.suffix in (".safetensors", ".bin"))
    assert hub.downloads == []
    assert hub.weight_bytes <= weights / 100


@pytest.mark.parametrize(("changes", "code", "named"), DOOMED.values(), ids=DOOMED)
async def test_a_doomed_repo_is_refused_with_its_cause(uploader, llama, changes, code, named):
    for change in changes:
        change(llama)
    failed = await uploader.refusal(uploader.publish(llama))
    assert failed.code == code, failed
    assert named in failed.message
    assert_weights_stayed(uploader.hub, llama)
    assert uploader.store.sizes() == {}


async def test_a_missing_repo_or_revision_is_refused(uploader, llama):
    assert (await uploader.refusal("owner/model")).code == "repo_not_found"
    failed = await uploader.refusal(uploader.publish(llama), revision="v2")
    assert (failed.code, "'v2'" in failed.message) == ("revision_not_found", True)


async def test_checkpoints_in_subfolders_are_pointed_to(uploader, llama):
    run = llama.parent / "run"
    run.mkdir()
    llama.rename(run / "checkpoint-500")
    assert "checkpoint-500" in (await uploader.refusal(uploader.publish(run))).hint


async def test_a_pickle_that_would_run_code_is_refused_and_does_not_run(uploader, llama, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    remove("model*")(llama)
    torch.save({"lm_head.weight": Planted()}, llama / "pytorch_model.bin")
    failed = await uploader.refusal(uploader.publish(llama))
    assert (failed.code, "mkdir" in failed.message) == ("unsafe_pickle", True)
    assert not (tmp_path / "ran").exists()


async def test_a_context_that_was_asked_for_is_refused_but_a_default_is_lowered(uploader, tmp_path):
    repo = uploader.publish(tiny_llama(tmp_path / "short", max_position_embeddings=512))
    failed = await uploader.refusal(repo, generation_params={"max_input_tokens": 500, "max_output_tokens": 13})
    assert (failed.code, "512" in failed.message) == ("context_too_short", True)
    assert (await uploader.upload(repo)).generation_params.max_input_tokens == 512 - 64


@pytest.mark.parametrize("limit", [{"max_model_size": 2**19}, {"max_parameters": 1000}], ids=str)
async def test_a_model_over_the_operators_limit_is_refused(driver, llama, limit):
    async with driver.running(**limit):
        failed = await driver.refusal(driver.publish(llama))
    assert (failed.code, next(iter(limit)).upper() in failed.message) == ("model_too_big", True)
    assert_weights_stayed(driver.hub, llama)


async def test_a_model_too_big_for_the_hardware_is_refused(uploader, llama):
    gpu = Device(id="GPU-0", name="Small", memory=2 * GIB, total_memory=2 * GIB)
    await Buckets(uploader.broker).hardware.put(SINGLE_ROW, Hardware(engine="vllm", devices=[gpu]))
    assert (await uploader.refusal(uploader.publish(llama))).code == "model_too_big"
    assert_weights_stayed(uploader.hub, llama)


async def test_an_architecture_is_refused_only_for_the_engine_that_lacks_it(driver, tmp_path):
    sizes = {"vocab_size": 512, "dim": 32, "hidden_dim": 32, "n_layers": 1, "n_heads": 2}
    repo = driver.publish(tiny_model(tmp_path / "scorer", "DistilBertForSequenceClassification", **sizes))
    async with driver.running(engine="vllm"):
        failed = await driver.refusal(repo)
        assert (failed.code, "DistilBert" in failed.message) == ("unsupported_architecture", True)
        cpu = Device(id="cpu", name="CPU", memory=8 * GIB, total_memory=8 * GIB)
        await Buckets(driver.broker).hardware.put(SINGLE_ROW, Hardware(engine="builtin", devices=[cpu]))
        assert (await driver.plan(repo)).gpus == 0


async def test_a_scheme_that_the_shapes_cannot_take_is_refused(uploader, tmp_path):
    folder = tiny_llama(tmp_path / "narrow", intermediate_size=192)
    failed = await uploader.refusal(uploader.publish(folder), quantization_mode="fp8_block")
    assert (failed.code, "has 192" in failed.message) == ("unsupported_scheme", True)
    assert_weights_stayed(uploader.hub, folder)


async def test_an_expert_of_another_shape_is_refused(uploader, tmp_path):
    folder = tiny_model(tmp_path / "moe", "MixtralForCausalLM", **TINY, num_local_experts=3)
    without("model.layers.1.block_sparse_moe.experts.2.w2.weight")(folder)
    failed = await uploader.refusal(uploader.publish(folder))
    assert (failed.code, "layers.1" in failed.message) == ("shape_mismatch", True)


@pytest.mark.parametrize(
    ("name", "value"), [("model.layers.1.mlp.up_proj.weight", torch.nan), ("model.norm.weight", -torch.inf)]
)
async def test_weights_that_are_not_finite_are_refused_and_leave_no_open_upload(uploader, llama, name, value):
    weights = load_weights(llama)
    weights[name].view(-1)[-1] = value
    save_weights(llama, weights, 3)
    failed = await uploader.refusal(uploader.publish(llama))
    assert (failed.code, name in failed.message) == ("weights_not_finite", True)
    assert uploader.store.open_uploads() == []
    assert list((uploader.settings.home / "scratch").iterdir()) == []
